"""Runs an array of commands, and then a function, as jobs. It needs cloudpickle. Usage: jobs.py"""

from allotment import Client, JobExecutor


def square(number: int) -> int:
    return number * number


def main() -> None:
    with Client() as client:
        sweep = client.submit_job(
            script='echo "hello, $ALLOT_TASK_LINE"', each_line=["ann", "bo"], walltime="1m"
        )
        print(client.wait_for_job(sweep).counts.succeeded, "tasks succeeded")
        for task in client.job(sweep).tasks:
            with client.log(sweep, task.index) as log:
                print(log.read().decode(), end="")

        with JobExecutor(client, cpus=1, walltime="1m", retries=1) as executor:
            print(list(executor.map(square, range(4))))


if __name__ == "__main__":
    main()
