import numpy as np
import pytest
from sklearn.svm import LinearSVC

from v2gcli import InputError
from v2gcli.evaluation import svm as solver
from v2gcli.evaluation.svm import fit_svm


def test_cross_validation_selects_the_better_scaling():
    rng = np.random.default_rng(0)
    labels = np.arange(300) % 3
    features = np.concatenate([np.eye(3)[labels] + rng.normal(0, 0.3, (300, 3)), rng.normal(0, 500, (300, 4))], 1)
    svm = fit_svm(features[:150], labels[:150])
    assert svm.scaling == "standardised"
    assert np.mean(svm.predict(features[150:]) == labels[150:]) > 0.9


def test_rare_classes_are_fitted_and_too_few_samples_are_rejected():
    labels = np.array([0, 0, 0, 1, 1, 1, 2])
    assert fit_svm(np.eye(3)[labels], labels).predict(np.eye(3)).tolist() == [0, 1, 2]
    with pytest.raises(InputError, match="3 or more training shapes"):
        fit_svm(np.eye(3), np.arange(3))


@pytest.mark.parametrize(("shapes", "width", "classes"), [(400, 12, 5), (30, 80, 3), (420, 20, 70)])
def test_solution_matches_liblinear(shapes, width, classes, monkeypatch):
    rng = np.random.default_rng(shapes)
    labels = 2 * (np.arange(shapes) % classes)
    features = (rng.normal(size=(2 * classes, width))[labels] + rng.normal(size=(shapes, width))) + 50
    features[:, 0] = 7
    svm = fit_svm(features, labels)
    reference = LinearSVC(C=svm.cost, fit_intercept=False, dual=False, tol=1e-8).fit(svm.scaler(features), labels)
    assert np.linalg.norm(svm.weights.T - reference.coef_) < 0.1 * np.linalg.norm(reference.coef_)
    assert np.mean(svm.predict(features) == reference.predict(svm.scaler(features))) > 0.98
    monkeypatch.setattr(solver, "_SVM_TOLERANCE", 1e-9)
    exact = solver._SvmProblem(features, labels, svm.scaling).solve_for_cost(svm.cost)
    assert np.allclose(exact.weights.T, reference.coef_, atol=5e-3)


def test_constant_features_give_finite_weights():
    assert np.isfinite(fit_svm(np.ones((12, 4)), np.arange(12) % 2).weights).all()
