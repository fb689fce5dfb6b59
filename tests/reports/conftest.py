# They need Playwright and Chromium, so they run only when they are named: `tox -e browser`.
collect_ignore = ["browser"]
