from lab import recipe

# Goes on inside the recipe's `with`.
ON_BOTH_NODES = """
    @parsl.python_app
    def node():
        import os, time

        time.sleep(0.2)
        return os.environ["SLURMD_NODENAME"]

    seen = set()
    while len(seen) < 2:
        seen |= {future.result() for future in [node() for _ in range(8)]}
    print(*sorted(seen))
    print(*(status.state.name for status in provider.status(list(provider.resources))))
"""


def test_a_block_of_two_nodes_runs_apps_and_is_cancelled(lab):
    assert lab.python("apps.py", recipe("apps.py") + ON_BOTH_NODES) == "90\nn1 n2\nRUNNING\n"
    lab.wait_until_idle()
    # Parsl asks for whole nodes.
    assert lab.jobs("State,NodeList,AllocCPUS") == [("CANCELLED", "n[1-2]", "8")]
