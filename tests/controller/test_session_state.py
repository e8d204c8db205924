"""What a test on a rank tells its session reaches the run's own."""

from xml.etree import ElementTree

import pytest


def test_one_ranks_shouldstop_and_an_xml_attribute_arrive(project):
    project.write(
        test_it="""
            def test_stops(world, request, record_xml_attribute):
                record_xml_attribute("owner", "training")
                if world.rank == 1:
                    request.session.shouldstop = "the budget is spent"

            def test_must_not_run(world):
                open("too far", "w").close()
        """
    )
    run = project.run("--dist-device=cpu", "--dist-world-size=2", "-o", "junit_family=xunit1")
    assert run.status == pytest.ExitCode.INTERRUPTED and "the budget is spent" in run.output
    assert not (project.folder / "too far").exists()
    assert ElementTree.parse(run.junit).find(".//testcase").get("owner") == "training"
