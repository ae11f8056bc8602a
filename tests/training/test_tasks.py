import itertools

import pytest
import torch

from v2gcli.training.tasks import compute_discriminative_loss


def compute_reference_loss(embeddings, instances):
    groups = [embeddings[instances == instance] for instance in instances.unique()]
    centres = [group.mean(0) for group in groups]
    pull = sum(((group - group.mean(0)).norm(dim=1) - 0.5).relu().square().mean() for group in groups) / len(groups)
    pushes = [(3 - (a - b).norm()).relu().square() for a, b in itertools.combinations(centres, 2)]
    return pull + sum(pushes) / max(len(pushes), 1) + 0.001 * sum(centre.norm() for centre in centres) / len(centres)


@pytest.mark.parametrize("seed", range(3))
def test_the_instance_loss_and_its_gradient_match_the_reference(seed):
    torch.manual_seed(seed)
    embeddings = torch.randn(3, 50, 4, requires_grad=True)
    instances = torch.stack([torch.randint(3, (50,)) * 2, torch.full((50,), 4), torch.randint(6, (50,))])
    actual = compute_discriminative_loss(embeddings, instances)
    expected = sum(map(compute_reference_loss, embeddings, instances)) / 3
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(*(torch.autograd.grad(loss, embeddings) for loss in (actual, expected)))
