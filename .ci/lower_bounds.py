"""Print the direct dependencies, pinned to their lower bounds. Those named as arguments are left out."""

import sys
import tomllib
from pathlib import Path

from packaging.requirements import Requirement

project = tomllib.loads(Path("pyproject.toml").read_text("utf-8"))["project"]
extras = project["optional-dependencies"]
lines = project["dependencies"] + [line for name in ("onnx", "pesq", "pitch") for line in extras[name]]
for requirement in map(Requirement, lines):
    for bound in requirement.specifier:
        if bound.operator == ">=" and requirement.name not in sys.argv[1:]:
            requirement.specifier = f"=={bound.version}"
            print(requirement)
            if requirement.name == "lightning":
                print(f"pytorch-lightning=={bound.version}")
print("pyparsing<3.3")  # later ones make an old Matplotlib print hundreds of warnings
