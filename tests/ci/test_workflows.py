"""The shipped workflows, held against GitHub's documented rules."""

import yaml

from support.project import REPOSITORY

PATHS = [*REPOSITORY.glob(".github/workflows/*.yml"), *REPOSITORY.glob("examples/**/*.yml")]
WORKFLOWS = {path.stem: yaml.safe_load(path.read_text()) for path in PATHS}


def triggers(event):
    return [workflow[True][event] for workflow in WORKFLOWS.values() if event in workflow[True]]  # YAML's `on` is true


def test_no_schedule_is_on_the_hour():
    minutes = [int(entry["cron"].split()[0]) for schedule in triggers("schedule") for entry in schedule]
    assert minutes and all(minute % 15 for minute in minutes)


def test_a_push_names_its_branches_or_tags_since_paths_let_every_tag_through():
    assert {bool(push.keys() & {"branches", "tags"}) for push in triggers("push")} == {True}
