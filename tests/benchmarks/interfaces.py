"""A call of every command and public function, for `bench_interfaces`.

`{data}` is a labelled directory of `{count}` meshes, `{pool}` the same without labels, `{file}` one of them, and
`{shapes}` that one or, for the large input, all. `{scan}` is a table of 1,000 points for each mesh, `{out}` a scratch
directory, and a stage's name its artifact.
"""

from dataclasses import dataclass, field

from v2gcli.config.recipes import PROBE_BACKBONE


@dataclass(frozen=True)
class InterfaceCall:
    """A command, and the function that takes the same arguments, if there is one."""

    command: str
    function: str | None
    arguments: list[str]
    options: dict = field(default_factory=dict)

    def build_arguments(self, values):
        flags = (word for name, value in self.options.items() for word in (f"--{name.replace('_', '-')}", value))
        return [str(word).format_map(values) for word in (self.command, *self.arguments, *flags)]

    def build_python_source(self, values):
        keywords = (f"{name}={value if value == '{count}' else repr(value)}" for name, value in self.options.items())
        return f"v2gcli.{self.function}({', '.join([*map(repr, self.arguments), *keywords])})".format_map(values)


# Training is cut to an epoch, since bench_students and bench_teacher time its steps.
INTERFACE_CALLS = [
    InterfaceCall("import", "import_shapes", ["{data}"]),
    InterfaceCall("render", "render", ["{import}"], {"size": 112, "views": 6}),
    InterfaceCall("visibility", "visibility", ["{render}"]),
    InterfaceCall("train-teacher", "train_teacher", ["{render}"]),
    InterfaceCall("extract-teacher-feats", "extract_teacher_feats", ["{train-teacher}"]),
    InterfaceCall("distill", "distill", ["{extract-teacher-feats}"], {"epochs": 1}),
    InterfaceCall("eval", "eval", ["{distill}"]),
    InterfaceCall("compare", "compare", ["{extract-teacher-feats}"], {"epochs": 1, "seeds": 2}),
    InterfaceCall("gen-primitives", "gen_primitives", [], {"count": "{count}"}),
    InterfaceCall("pretrain", "pretrain", ["{gen-primitives}"], {"student": "lean", "epochs": 1}),
    InterfaceCall("prune", "prune", ["{pretrain}"], {"target": "{import}", "keep": 20}),
    InterfaceCall("eval-svm", "eval_svm", ["{pretrain}"], {"on": "{import}"}),
    InterfaceCall("suggest", "suggest", ["{pool}"], {"count": 10}),
    InterfaceCall("audit", "audit", ["{data}"]),
    InterfaceCall("similar", "similar", ["{pool}", "{file}"]),
    InterfaceCall("report", "report", ["{eval}"], {"out": "{out}/report.html"}),
    InterfaceCall("predict", None, ["{distill}", "{shapes}"]),
    InterfaceCall("embed", None, ["{distill}", "{shapes}"], {"out": "{out}/embeddings.h5"}),
    InterfaceCall("export", None, ["{import}", "{out}/shapes.h5"]),
    InterfaceCall("show", None, ["{distill}"], {"out": "{out}/model.png"}),
    InterfaceCall("table", None, ["--row", "lean", "{eval}", "-"]),
    InterfaceCall("fetch", None, [], {"backbone": PROBE_BACKBONE}),
    InterfaceCall("ls", None, []),
    InterfaceCall("verify", None, []),
    InterfaceCall("gc", None, []),
]
# What only Python has.
PYTHON_SNIPPETS = {
    "read_shape": "v2gcli.read_shape('{scan}')",
    "load_model": "v2gcli.load_model('{distill}')",
    "Model.predict": "v2gcli.load_model('{distill}').predict('{shapes}')",
    "Model.embed": "v2gcli.load_model('{distill}').embed('{shapes}')",
    "Artifact": "import pathlib; v2gcli.Artifact.open(pathlib.Path('{import}')).summary",
    "DistillationDataset": "list(v2gcli.DistillationDataset('{extract-teacher-feats}', '{visibility}'))",
    "DistillationLoss": """import torch
loss, features = v2gcli.DistillationLoss(256, 512), torch.rand(16, 1024, 256, requires_grad=True)
for _ in range({count} // 16):
    loss(features, torch.rand(16, 6, 1024) < 0.4, torch.rand(16, 6, 512)).backward()""",
}
