"""Answering a question from a scope's facts and episodes: by meaning, words and time."""

import re
from collections.abc import Mapping, Sequence
from datetime import datetime, timedelta

import asyncpg

from tailrace.memory.ports import Scores
from tailrace.postgres import Pool
from tailrace_memory import time_words, timeline
from tailrace_memory.catalogue import Collection
from tailrace_memory.searching import Searcher
from tailrace_memory.terms import words_of
from tailrace_memory.time_words import Period
from tailrace_memory.writes import tag_of
from tailrace_schemas.remembering import Recollection
from tailrace_schemas.remembering_calls import Question

_WEIGHT_OF_WORDS = 0.35
_WEIGHT_OF_PERIOD = 0.4
_WEIGHT_OF_AGE = 0.1
"""The most that age takes away: it orders like memories, and buries no better answer."""
_WEIGHT_OF_AGE_FOR_LATEST = 0.4
_IF_SUPERSEDED = 0.9

# They carry a conversation along, and say nothing of its subject.
_SMALL_TALK = re.compile(
    r"\b(?:i|me|my|mine|we|us|our|you|your|he|him|his|she|her|user|am|were|been|have|has|had|can"
    r"|could|would|should|about|from|any|again|please|tell|told|say|said|mention(?:ed)?"
    r"|remember|remind|talk(?:ed)?|discuss(?:ed)?|m|d|t|ve|ll|re)\b",
    re.IGNORECASE,
)

# Each chunk of the memories that may answer, and whether it is of the period that was asked about.
_ELIGIBLE = """
    SELECT c.id, m.id, valid_from < $9 AND $8 <= CASE
        WHEN kind = 'episode' OR valid_until IS NULL AND slot IS NULL THEN valid_from
        ELSE coalesce(valid_until - interval '1 microsecond', 'infinity') END
    FROM memories m JOIN chunks c ON (c.collection, c.document) = (m.collection, m.id)
    WHERE m.collection = $1 AND kind = coalesce($2, kind)
        AND (kind = 'fact' OR person = coalesce($3, person))
        AND valid_from <= coalesce($4::timestamptz, 'infinity')
        AND CASE kind WHEN 'fact' THEN coalesce(valid_until > $5, true)
            ELSE coalesce(valid_from >= $6, true) END
        AND coalesce(valid_from < $7, true)
    ORDER BY stated_at DESC, c.id DESC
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
        period, topic = time_words.period_in(recall.query, now)
        eligible = await self._eligible(collection, asked, now, period)
        owners = {chunk: memory for chunk, memory, _ in eligible}
        timely = {chunk: memory for chunk, memory, is_timely in eligible if is_timely}
        if not owners:
            return []
        if not recall.query.strip():
            latest = list(dict.fromkeys(owners.values()))[: recall.k]
            rows = await self._rows(collection, latest)
            return [timeline.recollection(rows[each]) for each in latest if each in rows]

        words = _SMALL_TALK.sub(" ", topic)
        wanted = set(words_of(words))
        by_words: Scores = {}
        by_meaning: Scores = {}
        # The period's own best are sought as well, or those of other times would crowd them out.
        for among in filter(None, (owners, timely)):
            keyword, nearest = await self._searcher.candidates(
                collection, words, topic if wanted else recall.query, list(among)
            )
            by_words |= keyword
            by_meaning |= nearest
        word_scores, meanings = _best(by_words, owners, 0.0), _best(by_meaning, owners, None)
        rows = await self._rows(collection, list(word_scores | meanings))

        in_period = set(timely.values())
        looks_back = period is not None or time_words.is_about_the_past(recall.query)
        wants_latest = time_words.wants_the_latest(recall.query)
        ageing = _WEIGHT_OF_AGE_FOR_LATEST if wants_latest else _WEIGHT_OF_AGE

        def score(row: asyncpg.Record) -> float:
            # In a short text one shared word can be the best match there is, and still mean little.
            share = len(wanted.intersection(words_of(row["body"]))) / max(1, len(wanted))
            value = _WEIGHT_OF_WORDS * word_scores.get(row["id"], 0.0) * share
            value += (1 - _WEIGHT_OF_WORDS) * meanings.get(row["id"], 0.0)
            if row["id"] in in_period:
                return value + (_WEIGHT_OF_PERIOD if wanted else 1.0)
            age = max(0.0, (now - row["stated_at"]) / self._half_life)
            value *= 1 - ageing * (1 - 0.5**age)
            has_ended = row["valid_until"] is not None and row["valid_until"] <= now
            return float(value * _IF_SUPERSEDED if has_ended and not looks_back else value)

        found = [timeline.recollection(row, round(score(row), 6)) for row in rows.values()]
        found.sort(key=lambda each: (each.score, each.valid_from, each.id), reverse=True)
        return found[: recall.k]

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
            *(recall.since, recall.until, *(period or (None, None))),
        )

    async def _rows(self, collection: Collection, ids: Sequence[str]) -> dict[str, asyncpg.Record]:
        rows = await self._pool.fetch(f"{timeline.SELECT} AND id = ANY ($2)", collection.id, ids)
        return {row["id"]: row for row in rows}


def _best(scores: Scores, owners: Mapping[int, str], floor: float | None) -> dict[str, float]:
    """Each memory's best chunk, scaled so that the best of all is 1."""
    if floor is None:
        # Among few candidates the worst may be a good answer, and is no measure of irrelevance.
        floor = min(min(scores.values(), default=0.0), max(scores.values(), default=0.0) - 0.3)
    spread = max(scores.values(), default=0.0) - floor
    rising = sorted(scores.items(), key=lambda item: item[1])
    return {owners[chunk]: (score - floor) / spread for chunk, score in rising}
