"""Libraries lay out their ranks in arrays, and hand `new_group` a row."""

TESTS = """
    import numpy, pytest, torch, torch.distributed as dist

    @pytest.fixture
    def group():
        return dist.new_group(numpy.arange(2))

    def test_transfer(world, group):
        (dist.recv if world.rank else dist.send)(torch.ones(1), 1 - world.rank, group)

    def test_omitted(world, group):
        if world.rank:
            dist.barrier(group)

    def test_left_over(world, group):
        if world.rank:
            dist.barrier(group, async_op=True)
"""


def test_members_may_be_numpys_integers(project):
    project.write(test_it=TESTS)
    options = "--dist-device=cpu", "--dist-world-size=2", "--dist-stall=0.2", "--dist-timeout=30"
    cases = project.run(*options).cases
    assert cases["test_transfer"].outcome == "passed"
    assert cases["test_omitted"].message.startswith("deadlock")
    assert cases["test_left_over"].message.startswith("unfinished communication")
