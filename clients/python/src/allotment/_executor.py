"""A `concurrent.futures.Executor` that runs each call as a job."""

import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor, Future, InvalidStateError
from contextlib import suppress
from itertools import islice
from queue import SimpleQueue
from typing import Any, ParamSpec, TypeVar

from typing_extensions import Unpack

from allotment import _calls, _submissions, pb
from allotment import _requests as requests
from allotment._blocking import Client
from allotment._errors import Invalid
from allotment._submissions import MAX_WORK_BYTES, Submission
from allotment._tasks import seen_through
from allotment._tracker import Outcome, Tracked, Tracker

_P = ParamSpec("_P")
_T = TypeVar("_T")

# Each call is a new job, of one task.
_UNFIT = ("array", "each_line", "max_running", "key", "dry_run")
# Well within the broker's limit, in any alphabet.
_LONGEST_NAME = 32


class JobFuture(Future[_T]):
    """The outcome of a call. It can be cancelled until it is done, so it never counts as `running`."""

    _job_id = 0

    @property
    def job_id(self) -> int:
        """For `Client.log` and `allot jobs`."""
        return self._job_id


class JobExecutor(Executor):
    """Runs functions as jobs. The call travels in the job's script, and the result in its log.

    The keywords are those of `submit_job`, and apply to each call. Without `client`, it makes its own.

    The nodes need cloudpickle, this minor version of Python, and the modules that the function imports.
    `python` names their interpreter. By default it is this one if they have it, and otherwise `python3`.
    Unless `directory`, `output` or `error` is given, a node that lacks this process's directory uses the
    user's home.
    """

    def __init__(
        self, client: Client | None = None, *, python: str | None = None, **submission: Unpack[Submission]
    ) -> None:
        try:
            import cloudpickle
        except ImportError as error:
            advice = "JobExecutor needs cloudpickle; install it, or this package's extra 'executor'"
            raise ImportError(advice, name="cloudpickle") from error
        if not isinstance(client, Client | None):
            raise TypeError(f"JobExecutor takes a blocking Client, not {type(client).__name__}")
        if unfit := [keyword for keyword in _UNFIT if submission.get(keyword)]:
            raise Invalid(f"{unfit[0]} does not go with an executor, which makes one new job for each call")
        self._dumps: Callable[[object], bytes] = cloudpickle.dumps
        self._python = python
        self._template = _submissions.submission((), None, submission)
        work = self._template.work
        self._directories: list[str] = []
        if submission.get("directory") is None and not (work.output or work.error):
            self._directories, work.directory = [work.directory, "~"], "/"
        tags = {"allotment.executor": requests.new_key()}
        self._template.request.tags.update(tags)
        self._owns_client = client is None
        self._client = client or Client()
        self._runner = self._client._runner
        self._tracker = Tracker(self._client._twin, tags)
        self._outcomes: SimpleQueue[tuple[JobFuture[Any], Outcome]] = SimpleQueue()
        self._closed = threading.Event()
        self._lock = threading.Lock()
        # The lock guards these. A future is open from `submit` until its job has ended or was cancelled.
        self._open: set[JobFuture[Any]] = set()
        self._deliverer: threading.Thread | None = None
        self._is_shut_down = False

    def submit(self, fn: Callable[_P, _T], /, *args: _P.args, **kwargs: _P.kwargs) -> JobFuture[_T]:
        """Submits `fn(*args, **kwargs)`, and returns once the job is on disk. It raises as `submit_job` does.

        The future raises what the function raised, with a `RemoteTraceback` as its cause, or `JobFailed`.
        """
        future: JobFuture[_T] = JobFuture()
        job = Tracked(requests.new_key(), lambda outcome: self._outcomes.put((future, outcome)))
        message = self._message(fn, self._dumps((fn, args, kwargs)), job.token)

        def on_done(_: object) -> None:
            if future.cancelled():
                # Until this is called, `wait` and `as_completed` do not count it as done.
                future.set_running_or_notify_cancel()
                self._runner.post(job.cancel)

        future.add_done_callback(on_done)
        try:
            self._add(future)
            self._runner.run(lambda: seen_through(self._tracker.submit(message, job)))
        except BaseException:
            # After an interrupt, the job may exist.
            future.cancel()
            if not job.id and future in self._open:
                job.on_end(lambda: None)
            raise
        future._job_id = job.id
        return future

    def map(
        self,
        fn: Callable[..., _T],
        *iterables: Iterable[Any],
        timeout: float | None = None,
        chunksize: int = 1,
    ) -> Iterator[_T]:
        """Like the built-in `map`, with a job for every `chunksize` items."""
        if chunksize < 1:
            raise Invalid("chunksize must be at least 1")
        if chunksize == 1:
            return super().map(fn, *iterables, timeout=timeout)

        # A local function is pickled by value, so the node needs no copy of this package.
        def run_chunk(chunk: list[tuple[Any, ...]]) -> list[_T]:
            return [fn(*args) for args in chunk]

        run_chunk.__name__ = _name(fn)
        items = zip(*iterables, strict=False)
        chunks = super().map(run_chunk, iter(lambda: list(islice(items, chunksize)), []), timeout=timeout)
        return (result for chunk in chunks for result in chunk)

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        """Takes no more calls. `cancel_futures` cancels every job that has not ended, running or not."""
        with self._lock:
            is_ours_to_close = not self._is_shut_down and not self._open
            self._is_shut_down = True
            futures, deliverer = list(self._open), self._deliverer
        if cancel_futures:
            # The last first, or each would start in the place of one that was just cancelled.
            for future in sorted(futures, key=lambda it: -it.job_id):
                future.cancel()
        if is_ours_to_close:
            self._close()
        if wait and threading.current_thread() is not deliverer:
            self._closed.wait()

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self.shutdown(cancel_futures=kind is not None and issubclass(kind, KeyboardInterrupt))

    def _message(self, fn: object, call: bytes, token: str) -> pb.SubmitRequest:
        message = pb.SubmitRequest()
        message.CopyFrom(self._template)
        message.name, message.request.key = message.name or _name(fn), requests.new_key()
        message.work.script = _calls.script(call, token, self._python, self._directories)
        if (size := message.work.ByteSize()) > MAX_WORK_BYTES:
            raise Invalid(
                f"the function and its arguments take {len(call)} bytes when pickled, which makes a job of "
                f"{size}, and a job may have {MAX_WORK_BYTES}; let the function fetch its data"
            )
        return message

    def _add(self, future: JobFuture[Any]) -> None:
        with self._lock:
            if self._is_shut_down:
                raise RuntimeError("cannot schedule new futures after shutdown")
            if self._deliverer is None:
                # No daemon: as with other executors, the program ends only when its futures are done.
                deliverer = threading.Thread(target=self._deliver, name="allotment-executor", daemon=False)
                deliverer.start()
                self._deliverer = deliverer
            self._open.add(future)

    def _deliver(self) -> None:
        """Completes futures while any is open. Their callbacks run here, so they may use the client."""
        while self._deliver_next():
            pass

    def _deliver_next(self) -> bool:
        future, outcome = self._outcomes.get()
        with suppress(InvalidStateError):
            try:
                result = None if future.cancelled() else outcome()
            except BaseException as error:
                future.set_exception(error)
            else:
                future.set_result(result)
        with self._lock:
            self._open.discard(future)
            if self._open:
                return True
            self._deliverer, is_ours_to_close = None, self._is_shut_down
        if is_ours_to_close:
            self._close()
        return False

    def _close(self) -> None:
        try:
            self._runner.run(self._tracker.close)
            if self._owns_client:
                self._client.close()
        finally:
            self._closed.set()


def _name(fn: object) -> str:
    return str(getattr(fn, "__name__", type(fn).__name__)).strip("<>")[:_LONGEST_NAME]
