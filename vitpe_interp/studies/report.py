"""A study's report: what was run, the verdicts, and the measurements over seeds."""

from vitpe_interp.viz.page import Section, render_page


def parts_shown(study, table):
    return study.sections


def render_report(study, result):
    return render_page(study.title, [Section("Claims", tables=[result.claims])])
