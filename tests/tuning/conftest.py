from support.shortcuts import without_report  # noqa: F401
