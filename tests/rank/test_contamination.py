"""Nothing that one test leaves behind reaches the next, and long runs stay bounded."""

import json

from inner_run import each_costly_start_method


@each_costly_start_method
def test_no_test_sees_what_another_left(project, method):
    project.copy("contamination")
    run = project.run("--dist-device=cpu", "--dist-world-size=2", f"--dist-start-method={method}")
    assert list(run.outcomes.values()) == ["passed"] * 24


def test_resources_stay_bounded_over_2000_tests(project):
    project.write(
        test_many="""
            import json, psutil, pytest, torch.distributed as dist

            def usage(process):
                return process.num_fds(), process.num_threads(), process.memory_info().rss

            @pytest.mark.parametrize("index", range(2000))
            def test_one(world, index):
                assert world.device.type == "cpu" and world.local_rank == dist.get_rank()
                if index % 10 == 0:
                    dist.barrier(dist.new_group())
                    if world.rank == 0:
                        rank = psutil.Process()
                        with open("usage", "a") as file:
                            both = usage(rank) + usage(rank.parent())
                            print(json.dumps(both), file=file)
        """
    )
    assert project.run("--dist-device=cpu", "--dist-world-size=2", "-q").status == 0
    samples = [json.loads(line) for line in (project.folder / "usage").read_text().splitlines()]
    assert len(samples) == 200
    for column in zip(*samples, strict=True):
        assert max(column[100:]) <= 1.1 * max(column[:100])
