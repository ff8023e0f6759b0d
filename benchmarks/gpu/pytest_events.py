"""A pytest plugin that prints each result when it is known. pytest keeps failures for its end."""

import json

MARKER = "@event "


def pytest_collection_finish(session):
    _emit(collected=len(session.items))


def pytest_collectreport(report):
    if report.failed:
        _emit(test=report.nodeid, outcome="failed", detail=report.longreprtext)


def pytest_runtest_logstart(nodeid):
    _emit(started=nodeid)


def pytest_runtest_logreport(report):
    if report.when == "call" or not report.passed:
        detail = report.longreprtext + (f"\n{report.capstderr}" if report.failed else "")
        _emit(test=report.nodeid, outcome=report.outcome, detail=detail, seconds=report.duration)


def _emit(**event):
    print(MARKER + json.dumps(event), flush=True)
