"""When to try a call again, and when to give up. It reads no clock: the caller passes the time spent."""

import random

# All times are seconds. How long an address may stay silent at first: a healthy broker answers in
# milliseconds.
SILENCE = 2.0
# Patience stops doubling here, so that a watcher still finds a broker that comes back.
LONGEST_SILENCE = 32.0
# About the time that a small broker takes to restart.
FIRST_PAUSE = 0.05
# Short enough that a lease outlives a failover, long enough to spread a crowd of clients.
LONGEST_PAUSE = 1.0
# Outlasts a restart or a failover, and is half of the usual lease.
TIMEOUT = 30.0
# Lets a broker that was started a moment ago bind its port, and still feels prompt.
FIRST_CONTACT_TIMEOUT = 1.5

# The module's own generator is the program's, which may have seeded it.
_random = random.SystemRandom()


class Miss(Exception):
    """An attempt that got no answer: the connection broke, or the broker cannot serve."""

    may_have_arrived = True


class Refused(Miss):
    """No connection was made, so nothing was sent."""

    may_have_arrived = False


class Unproven(Refused):
    """The same, because the broker did not prove itself."""


class Busy(Miss):
    """The caller is over its rate, and the call did nothing."""

    may_have_arrived = False


class Away(Busy):
    """The broker answers, but is not in touch with the node that has what the call asks for."""


class Standby(Miss):
    """The broker does not lead, and the call did nothing."""

    may_have_arrived = False


class Silent(Miss):
    """Nothing came back in time."""

    def __str__(self) -> str:
        return "it does not answer"


def jittered(pause: float) -> float:
    return pause * _random.uniform(0.5, 1.0)


class Schedule:
    """The attempts of one call. The limit `refused` applies while every attempt has been refused."""

    def __init__(self, total: float, refused: float, addresses: int) -> None:
        self._total, self._refused, self._addresses = total, refused, addresses
        self._misses = 0
        self._patience = SILENCE
        self._pause = FIRST_PAUSE
        self._silence_this_round = False
        self._only_refused = True
        self.may_have_arrived = False

    def patience(self, spent: float) -> float:
        """How long the next attempt may take."""
        return max(0.0, min(self._patience, self._total - spent))

    def after(self, miss: Miss, spent: float) -> float | None:
        """The pause before the next attempt, or None to give up."""
        # A busy broker is asked again, so it gives no turn to the next address.
        self._misses += not isinstance(miss, Busy)
        self._silence_this_round |= isinstance(miss, Silent)
        self._only_refused &= isinstance(miss, Refused)
        self.may_have_arrived |= miss.may_have_arrived
        pause = 0.0
        if isinstance(miss, Busy) or self._misses % self._addresses == 0:
            pause = jittered(self._pause)
            self._pause = min(2 * self._pause, LONGEST_PAUSE)
            if self._silence_this_round:
                self._silence_this_round = False
                self._patience = min(2 * self._patience, LONGEST_SILENCE)
            if self._only_refused and spent + pause >= self._refused:
                return None
        # An attempt with no time for its answer would hide the cause, and leave the outcome unknown.
        return pause if spent + pause < self._total - min(0.1, self._total / 10) else None
