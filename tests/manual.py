import re
from pathlib import Path

ROOT = Path(__file__).parents[1]


def snippets(page, language="python"):
    """The code blocks of a page, of which there must be some."""
    found = re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text("utf-8"), re.DOTALL)
    assert found
    return found
