"""Answering a question from a scope's facts and episodes: by meaning, words and time."""

import re
from collections.abc import Iterable, Mapping, Sequence
from datetime import datetime, timedelta

import asyncpg

from tailrace.memory.retrieval_ports import Scores
from tailrace.postgres import Pool
from tailrace_memory import time_words, timeline
from tailrace_memory.catalogue import Collection
from tailrace_memory.fusion import DEPTH
from tailrace_memory.searching import Searcher
from tailrace_memory.terms import words_of
from tailrace_memory.time_words import Period
from tailrace_memory.writes import tag_of
from tailrace_schemas.remembering import Recollection
from tailrace_schemas.remembering_calls import Question

_WEIGHT_OF_WORDS = 0.1
_WEIGHT_OF_IDENTIFIERS = 0.5
"""Vectors hardly tell one order number from the next."""
_WEIGHT_OF_CROWDING = 0.5
_IF_OF_THE_PERIOD = 2.0
_IF_PERHAPS_OF_THE_PERIOD = 1.1
_WEIGHT_OF_AGE = 0.1
"""The most that age takes away: it orders like memories, and buries no better answer."""
_WEIGHT_OF_AGE_FOR_LATEST = 0.4
_IF_NOT_CURRENT = 0.9
_MOST_CANDIDATES = 500
"""Chunks, of which one memory can take up many."""

_TOKEN = re.compile(r"[\w-]+")
_MARK_OF_AN_IDENTIFIER = re.compile(r"\d{3}|_|[^\W\d]-?\d|[a-z][A-Z]")

# They carry a conversation along, and say nothing of its subject.
_SMALL_TALK = re.compile(
    r"\b(?:i|me|my|mine|we|us|our|you|your|he|him|his|she|her|user|am|were|been|have|has|had|can"
    r"|could|would|should|about|from|any|again|please|tell|told|say|said|mention(?:ed)?"
    r"|remember|remind|talk(?:ed)?|discuss(?:ed)?|happen(?:ed)?|m|d|t|ve|ll|re)\b",
    re.IGNORECASE,
)

# The memories that may answer, and whether each is of the period that was asked about.
_ELIGIBLE = """
    SELECT chunks, m.id, valid_from < $9 AND $8 <= CASE
        WHEN kind = 'episode' OR valid_until IS NULL AND slot IS NULL THEN valid_from
        ELSE coalesce(valid_until - interval '1 microsecond', 'infinity') END AS is_timely,
        kind = 'episode' OR valid_from <= $10 AND coalesce(valid_until > $10, true) AS is_current,
        slot, superseded_by
    FROM memories m JOIN (
        SELECT document, array_agg(id) AS chunks FROM chunks WHERE collection = $1 GROUP BY document
    ) c ON c.document = m.id
    WHERE m.collection = $1 AND kind = coalesce($2, kind)
        AND (kind = 'fact' OR person = coalesce($3, person))
        AND valid_from <= coalesce($4::timestamptz, 'infinity')
        AND CASE kind WHEN 'fact' THEN coalesce(valid_until > $5, true)
            ELSE coalesce(valid_from >= $6, true) END
        AND coalesce(valid_from < $7, true)
    ORDER BY stated_at DESC, chunks[1] DESC
"""


class Recaller:
    def __init__(self, pool: Pool, searcher: Searcher, half_life: timedelta) -> None:
        self._pool = pool
        self._searcher = searcher
        self._half_life = half_life

    async def recall(
        self, collection: Collection, asked: Question, now: datetime
    ) -> list[Recollection]:
        recall = asked.recall
        now = recall.as_of or recall.now or now
        period, naming, topic = time_words.period_in(recall.query, now)
        is_sure = time_words.surely_means_its_period(recall.query, naming)
        eligible = await self._eligible(collection, asked, now, period)
        if not recall.query.strip():
            bounded = recall.since or recall.until
            latest = [row["id"] for row in eligible if row["is_current"] or bounded][: recall.k]
            rows = await self._rows(collection, latest)
            return [timeline.recollection(rows[each]) for each in latest if each in rows]
        if not eligible:
            return []

        words, dates = _SMALL_TALK.sub(" ", topic), time_words.calendar_words(naming)
        wanted, dated = set(words_of(words)), set(words_of(dates))
        marked = filter(_MARK_OF_AN_IDENTIFIER.search, _TOKEN.findall(words))
        identifiers = [parts for each in set(marked) if (parts := set(words_of(each)))]
        word_scores, plain, meanings = await self._candidates(
            collection, eligible, f"{words} {dates}", topic if wanted else recall.query
        )
        memories = {row["id"]: row for row in eligible}
        currents = _current_instead(memories, word_scores | meanings)
        rows = await self._rows(collection, [*word_scores, *meanings, *currents.values()])
        ongoing = period is not None and period.start <= now < period.end
        wants_latest = time_words.wants_the_latest(recall.query)
        ageing = _WEIGHT_OF_AGE_FOR_LATEST if wants_latest else _WEIGHT_OF_AGE

        def score(key: str, meaning: Mapping[str, float]) -> float:
            row, said = rows[key], set(words_of(rows[key]["body"]))
            # In a short text one shared word can be the best match there is, and still mean little.
            share = len((wanted | dated) & said) / max(1, len(wanted | dated))
            value = _WEIGHT_OF_WORDS * word_scores.get(key, 0.0) * share
            value += (1 - _WEIGHT_OF_WORDS) * meaning.get(key, 0.0)
            if identifiers:
                matched = sum(parts <= said for parts in identifiers) / len(identifiers)
                value += _WEIGHT_OF_IDENTIFIERS * matched
            is_timely = memories[key]["is_timely"] or (dated and dated <= said)
            if is_timely and not wanted:
                return value + 1  # The time is all that was asked about.
            # What stands now is as much of today as what was said today.
            is_timely = is_timely or (
                ongoing and row["kind"] == "fact" and memories[key]["is_current"]
            )
            if is_timely and is_sure:
                return value * _IF_OF_THE_PERIOD
            age = max(0.0, (now - row["stated_at"]) / self._half_life)
            value *= 1 - ageing * (1 - 0.5**age)
            value *= _IF_PERHAPS_OF_THE_PERIOD if is_timely else 1
            return float(value if memories[key]["is_current"] else value * _IF_NOT_CURRENT)

        scores = {key: score(key, meanings) for key in rows}
        if len(scores) > 1:
            # A fact often told in other words is a crowd too, so the plainly best stays second.
            best = max(rows, key=lambda key: score(key, plain))
            scores[best] = max(scores[best], sorted(scores.values())[-2] + 1e-6)
        for other, current in currents.items():
            only_it_fits = memories[other]["is_timely"] and not memories[current]["is_timely"]
            if other in scores and current in scores and not (is_sure and only_it_fits):
                scores[current] = max(scores[current], scores[other])

        found = [timeline.recollection(rows[key], round(scores[key], 6)) for key in rows]
        found.sort(
            key=lambda it: (it.score, memories[it.id]["is_current"], it.valid_from, it.id),
            reverse=True,
        )
        return found[: recall.k]

    async def _candidates(
        self, collection: Collection, eligible: Sequence[asyncpg.Record], words: str, meaning: str
    ) -> tuple[dict[str, float], dict[str, float], dict[str, float]]:
        """Memories' scores by words, by meaning, and by meaning with crowding taken off."""
        from tailrace_memory.crowding import crowding  # NumPy is loaded on first use.

        owners = {chunk: row["id"] for row in eligible for chunk in row["chunks"]}
        timely = [chunk for row in eligible if row["is_timely"] for chunk in row["chunks"]]
        by_words: Scores = {}
        by_meaning: Scores = {}
        depth = min(_MOST_CANDIDATES, DEPTH * len(owners) // len(eligible))
        # The period's own best are sought as well, or those of other times would crowd them out.
        for among in filter(None, (list(owners), timely)):
            keyword, nearest = await self._searcher.candidates(
                collection, words, meaning, among, depth
            )
            by_words |= keyword
            by_meaning |= nearest
        crowds = crowding(await self._searcher.vectors(list(by_meaning)))
        worst = max(crowds.values(), default=0.0)
        apart = {c: s - _WEIGHT_OF_CROWDING * crowds.get(c, worst) for c, s in by_meaning.items()}
        return (
            _best(by_words, owners, 0.0),
            _best(by_meaning, owners, None),
            _best(apart, owners, None),
        )

    async def _eligible(
        self, collection: Collection, asked: Question, now: datetime, period: Period | None
    ) -> list[asyncpg.Record]:
        recall = asked.recall
        held_after: datetime | None = now
        if recall.as_of is None:
            if recall.since or recall.until:
                held_after = recall.since
            elif time_words.is_about_the_past(recall.query):
                held_after = None
            elif period is not None:
                held_after = min(period.start, now)
        reader = None if asked.reader is None else tag_of(asked.scope.tenant, asked.reader)
        return await self._pool.fetch(
            _ELIGIBLE,
            *(collection.id, recall.kind, reader, recall.as_of, held_after),
            *(recall.since, recall.until, *(period or (None, None)), now),
        )

    async def _rows(self, collection: Collection, ids: Sequence[str]) -> dict[str, asyncpg.Record]:
        rows = await self._pool.fetch(f"{timeline.SELECT} AND id = ANY ($2)", collection.id, ids)
        return {row["id"]: row for row in rows}


def _current_instead(memories: Mapping[str, asyncpg.Record], ids: Iterable[str]) -> dict[str, str]:
    """For each of these facts that has ended or is yet to begin, the one that holds now."""
    current = [row for row in memories.values() if row["is_current"]]
    in_slot = {row["slot"]: row["id"] for row in reversed(current) if row["slot"]}
    due_to_replace = {row["superseded_by"]: row["id"] for row in current}
    found = {}
    for key in ids:
        row, seen = memories[key], set()
        while not row["is_current"] and row["superseded_by"] in memories and row["id"] not in seen:
            seen.add(row["id"])
            row = memories[row["superseded_by"]]
        heir = row["id"] if row["is_current"] else in_slot.get(row["slot"], due_to_replace.get(key))
        if heir not in (None, key):
            found[key] = heir
    return found


def _best(scores: Scores, owners: Mapping[int, str], floor: float | None) -> dict[str, float]:
    """Each memory's best chunk, scaled so that the best of all is 1."""
    if floor is None:
        # Among few candidates the worst may be a good answer, and is no measure of irrelevance.
        floor = min(min(scores.values(), default=0.0), max(scores.values(), default=0.0) - 0.3)
    spread = max(scores.values(), default=0.0) - floor
    rising = sorted(scores.items(), key=lambda item: item[1])
    return {owners[chunk]: (score - floor) / spread for chunk, score in rising}
