"""Enforces a provider's `limits` across all executors with a ticket queue in the database."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from datetime import datetime, timedelta
from functools import partial
from time import monotonic

from django.conf import settings
from django.db import transaction
from django.db.models.functions import Now

from engine.providers.settings import Limits
from runs.execution.database import DatabaseThread, call_with_reconnect
from runs.lifecycle.owners import create_owner_id, is_owner_alive
from runs.models import ProviderRateLimit, ProviderTicket

_POLL_SECONDS = 0.05
# The maximum unused rate-limit time that a delayed poll may use in one burst.
_MAX_CATCH_UP = timedelta(seconds=0.25)


@dataclass(eq=False)
class _LimitedCall:
    concurrency: int | None
    seconds: float
    admission: asyncio.Future[None]
    ticket_id: int | None = None
    inherited_from: _LimitedCall | None = None


class SharedLimiter:
    def __init__(self, database: DatabaseThread) -> None:
        self._database = database
        self._queues: dict[str, _ProviderQueue] = {}

    @asynccontextmanager
    async def acquire_slot(self, key: str, limits: Limits, tokens: int) -> AsyncIterator[None]:
        seconds = limits.compute_interval_seconds(tokens)
        call = _LimitedCall(limits.concurrency, seconds, asyncio.get_running_loop().create_future())
        queue = self._queues.get(key) or self._queues.setdefault(
            key, _ProviderQueue(key, self._database)
        )
        queue.add_call(call)
        start_second = None
        try:
            await call.admission
            start_second = int(monotonic())
            yield
        finally:
            # Passing a slot to another executor takes one poll interval, which is much of a short
            # call. So this executor keeps the slot until the current second ends, then yields it to
            # the next ticket.
            queue.remove_call(
                call, keep_slot=bool(limits.concurrency) and start_second == int(monotonic())
            )

    def fail_waiting_calls(self, error: Exception) -> None:
        """Raise `error` in all calls that are waiting for a slot."""
        for queue in self._queues.values():
            queue.fail_waiting_calls(error)

    async def aclose(self) -> None:
        await asyncio.gather(*filter(None, (queue.task for queue in self._queues.values())))


class _ProviderQueue:
    """This executor's calls to one provider. One transaction per poll synchronises them all."""

    def __init__(self, provider: str, database: DatabaseThread) -> None:
        self._provider, self._database, self._owner_id = provider, database, create_owner_id()
        self._calls: dict[_LimitedCall, None] = {}
        self._changed = asyncio.Event()
        self._last_renewal_time = self._next_admission_time = 0.0
        self._retained_slot_count = 0
        self.task: asyncio.Task[None] | None = None

    def add_call(self, call: _LimitedCall) -> None:
        self._calls[call] = None
        self._changed.set()
        self.task = self.task or asyncio.create_task(self._poll_tickets())

    def remove_call(self, call: _LimitedCall, *, keep_slot: bool) -> None:
        slot_owner = call.inherited_from or call
        if keep_slot and not call.seconds and (waiting_calls := self._list_waiting_calls()):
            # Without a rate limit, the next call inherits this ticket and drops its own.
            waiting_calls[0].inherited_from = slot_owner
            waiting_calls[0].admission.set_result(None)
            del self._calls[waiting_calls[0]]
        else:
            del self._calls[slot_owner]
            self._retained_slot_count += keep_slot
        self._changed.set()

    def fail_waiting_calls(self, error: Exception) -> None:
        for call in self._list_waiting_calls():
            call.admission.set_exception(error)

    def _list_waiting_calls(self) -> list[_LimitedCall]:
        return [call for call in self._calls if not call.admission.done()]

    def _compute_poll_delay(self) -> float:
        """Return the seconds until a waiting call may be admitted or tickets need renewal."""
        renewal_seconds = float(settings.EVALWORKS_LEASE_SECONDS / 5)
        if not (waiting_calls := self._list_waiting_calls()):
            return renewal_seconds
        rate_limit_seconds = (
            self._next_admission_time - monotonic() if waiting_calls[0].seconds else 0
        )
        return min(max(rate_limit_seconds, _POLL_SECONDS), renewal_seconds)

    async def _poll_tickets(self) -> None:
        try:
            while self._calls or self._changed.is_set():
                with suppress(TimeoutError):
                    async with asyncio.timeout(self._compute_poll_delay()):
                        await self._changed.wait()
                admitted_ids = await self._database.submit_call(
                    call_with_reconnect, self._choose_poll_operation()
                )
                for call in self._list_waiting_calls():
                    if call.ticket_id in admitted_ids:
                        call.admission.set_result(None)
        except Exception as error:
            self.fail_waiting_calls(error)
        finally:
            self.task = None

    def _choose_poll_operation(self) -> Callable[[], set[int]]:
        is_rate_limited = any(call.seconds for call in self._list_waiting_calls())
        if not (self._changed.is_set() or is_rate_limited or self._is_renewal_due()):
            # The executor that releases a slot admits the next call, so this read needs no lock.
            return self._read_admitted_ids
        self._changed.clear()
        retained_slot_count, self._retained_slot_count = self._retained_slot_count, 0
        return partial(self._sync_tickets, list(self._calls), retained_slot_count)

    def _is_renewal_due(self) -> bool:
        return bool(
            monotonic() - self._last_renewal_time > min(1, settings.EVALWORKS_LEASE_SECONDS / 5)
        )

    def _read_admitted_ids(self) -> set[int]:
        owned_tickets = ProviderTicket.objects.filter(
            provider=self._provider, owner_id=self._owner_id
        )
        return set(owned_tickets.filter(admitted=True).values_list("pk", flat=True))

    @transaction.atomic
    def _sync_tickets(self, calls: list[_LimitedCall], retained_slot_count: int) -> set[int]:
        """Sync this executor's tickets with `calls`, admit those due and return admitted IDs."""
        rate_limits = ProviderRateLimit.objects.select_for_update().annotate(now=Now())
        if not (rate_limit := rate_limits.filter(pk=self._provider).first()):
            ProviderRateLimit.objects.get_or_create(pk=self._provider)
            rate_limit = rate_limits.get(pk=self._provider)
        tickets = ProviderTicket.objects.filter(provider=self._provider).order_by("pk")
        owned_tickets = tickets.filter(owner_id=self._owner_id)
        expiry = rate_limit.now + timedelta(seconds=settings.EVALWORKS_LEASE_SECONDS)
        owned_tickets.exclude(pk__in=[call.ticket_id for call in calls if call.ticket_id]).delete()
        if self._is_renewal_due():
            self._last_renewal_time = monotonic()
            owned_tickets.update(expires_at=expiry)
            owner_ids = set(tickets.values_list("owner_id", flat=True)) - {self._owner_id}
            dead_owner_ids = [
                owner_id for owner_id in owner_ids if is_owner_alive(owner_id) is False
            ]
            (
                tickets.filter(owner_id__in=dead_owner_ids)
                | tickets.filter(expires_at__lt=rate_limit.now)
            ).delete()
        queue = list(tickets)
        owned_ids = {ticket.pk for ticket in queue if ticket.owner_id == self._owner_id}
        queue += self._create_tickets(calls, owned_ids, expiry)
        priority_ids = [
            ticket.pk
            for ticket in queue
            if ticket.owner_id == self._owner_id and not ticket.admitted
        ][:retained_slot_count]
        queue.sort(key=lambda ticket: ticket.pk not in priority_ids)
        if due_ids := select_due_tickets(queue, rate_limit, rate_limit.now):
            tickets.filter(pk__in=due_ids).update(admitted=True)
            if any(ticket.seconds for ticket in queue):
                rate_limit.save()
        self._next_admission_time = (
            monotonic() + ((rate_limit.next_at or rate_limit.now) - rate_limit.now).total_seconds()
        )
        return {*due_ids, *(ticket.pk for ticket in queue if ticket.admitted)}

    def _create_tickets(
        self, calls: list[_LimitedCall], owned_ids: set[int], expiry: datetime
    ) -> list[ProviderTicket]:
        unticketed_calls = [call for call in calls if call.ticket_id not in owned_ids]
        tickets = ProviderTicket.objects.bulk_create(
            ProviderTicket(
                provider=self._provider,
                owner_id=self._owner_id,
                concurrency=call.concurrency,
                seconds=call.seconds,
                admitted=call.admission.done(),
                expires_at=expiry,
            )
            for call in unticketed_calls
        )
        for call, ticket in zip(unticketed_calls, tickets, strict=True):
            call.ticket_id = ticket.pk
        return tickets


def select_due_tickets(
    queue: list[ProviderTicket], rate_limit: ProviderRateLimit, now: datetime
) -> list[int]:
    """Return the IDs of the tickets to admit at `now`, and advance `rate_limit.next_at`.

    Calls are spread evenly over the minute to avoid bursts.
    """
    due_ids: list[int] = []
    in_flight_count = sum(ticket.admitted for ticket in queue)
    for ticket in (ticket for ticket in queue if not ticket.admitted):
        start = max(rate_limit.next_at or now, now - _MAX_CATCH_UP)
        is_full = (
            ticket.concurrency is not None and in_flight_count + len(due_ids) >= ticket.concurrency
        )
        if is_full or (ticket.seconds and start > now):
            break
        rate_limit.next_at = start + timedelta(seconds=ticket.seconds)
        due_ids.append(ticket.pk)
    return due_ids
