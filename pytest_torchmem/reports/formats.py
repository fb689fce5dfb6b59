"""The formats of reports. pytest imports this in every run."""

RENDERERS = {".md": "markdown_report", ".json": "json_report", ".html": "html_report"}
"""For each suffix of a report, its module in this package."""


def names_no_format(text: str) -> str:
    return f"{text!r} names no format. End it in .md, .json or .html."
