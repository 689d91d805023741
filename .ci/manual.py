"""An mkdocs hook that gives the site the repository's layout, so that links work in both."""

from pathlib import Path
from typing import Any

from mkdocs.structure.files import File, Files


def on_files(files: Files, config: Any) -> Files:
    root = Path(config.config_file_path).parent
    pages = [*root.glob("*.md"), *root.glob("docs/*"), *root.glob("results/**/*.*")]
    theme = [file for file in files if not file.is_documentation_page()]
    ours = [File(str(page.relative_to(root)), str(root), config.site_dir, True) for page in pages]
    return Files(theme + ours)
