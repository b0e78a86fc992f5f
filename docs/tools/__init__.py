"""The scripts that make the generated parts of the manual. Run them from the repository's root."""

from pathlib import Path

ROOT = Path(__file__).parents[2]
DOCS = ROOT / "docs"
