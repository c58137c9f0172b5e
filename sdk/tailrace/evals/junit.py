"""JUnit XML, for a CI system's page of tests."""

from xml.etree import ElementTree
from xml.etree.ElementTree import Element, SubElement

from tailrace.evals import wording
from tailrace.evals.report import Report
from tailrace.evals.wording import spelt_out


def to_junit(report: Report) -> str:
    """A test for each metric and each case. It holds a failure only if the eval failed."""
    root = Element("testsuites", name=f"eval {report.agent}")
    gate = SubElement(root, "testsuite", name=f"{report.agent}.gate")
    said = [wording.headline(report), *map(wording.agreement, report.agreements), *report.notes]
    _test(gate, "eval", said, " ".join(report.problems), kind="error")
    blamed: dict[str, str] = {}
    for metric, summary in report.metrics.items():
        cells = zip(wording.HEADINGS, wording.cells(summary), strict=True)
        _test(gate, metric, [f"{title}: {cell}" for title, cell in cells if cell], summary.failure)
        if summary.comparison is not None and summary.comparison.change == "worse":
            why = f"{metric} is worse than in the baseline."
            blamed = dict.fromkeys(summary.comparison.worse_cases, why) | blamed

    cases = SubElement(root, "testsuite", name=f"{report.agent}.cases")
    failed = {metric for metric, summary in report.metrics.items() if summary.failure}
    limited = {m for m in failed if not (c := report.metrics[m].comparison) or c.change != "worse"}
    for name, repeats in report.by_case().items():
        short = [metric for trial in repeats for metric in trial.shortfalls if metric in limited]
        failure = blamed.get(name) or (f"{short[0]} fell short." if short else "")
        test = _test(cases, name, wording.shortfalls(repeats), failure)
        test.set("time", f"{sum(trial.seconds for trial in repeats):.3f}")

    for group in (gate, cases, root):
        for total, tag in {"tests": "testcase", "failures": "failure", "errors": "error"}.items():
            group.set(total, str(len(group.findall(f".//{tag}"))))
    ElementTree.indent(root)
    return f'<?xml version="1.0" encoding="utf-8"?>\n{ElementTree.tostring(root, "unicode")}\n'


def _test(
    suite: Element, name: str, lines: list[str], failure: str, kind: str = "failure"
) -> Element:
    test = SubElement(suite, "testcase", classname=suite.attrib["name"], name=spelt_out(name))
    # Jenkins and GitLab obey [[ATTACHMENT|path]] in the output of a test.
    text = "\n".join(spelt_out(line).replace("\n", "\\n").replace("[[", "[ [") for line in lines)
    if failure:
        SubElement(test, kind, message=spelt_out(failure)).text = text
    elif text:
        SubElement(test, "system-out").text = text
    return test
