"""Recall with the default model, over a year of talk. The questions are model-labelled."""

import random
from datetime import timedelta
from itertools import batched, product

import pytest

from tailrace.memory import Episode, Fact
from tailrace_guardrail.server import running as guardrail
from tailrace_memory.memory import open_memory
from tests.memory import homework, workshop
from tests.memory.remembering import ANN, day, recalled, remember

NOW = day(2025, 3, 12)
SAID = """\
I can't eat peanuts, they make my throat swell. | Do I have any food allergies?
We adopted a beagle puppy and called him Biscuit. | What's my dog's name?
I've been a nurse at St Mary's for six years. | What do I do for a living?
My daughter Ines turns nine in June. | How old is my kid?
I drive a 2014 Corolla with a dented bumper. | Which car do I own?
I gave up meat after watching a documentary. | Am I a vegetarian?
We finally signed for the flat in Porto. | Where did we buy property?
I've started taking cello lessons on Thursdays. | Which instrument am I learning?
Heights terrify me, I can't even climb a ladder. | What am I afraid of?
My husband Tomas proposed on a ferry. | How did I get engaged?
I tore my knee ligament skiing. | What injury did I have?
I'm saving up for a month in Patagonia. | Where do I want to travel?
I studied chemistry at Leeds. | What was my degree in?
Always book me an aisle seat. | Where do I like to sit on a plane?
I take metformin twice a day. | What medication am I on?
My mum was diagnosed with Parkinson's. | Is anyone in my family ill?
I finished the Berlin marathon in under four hours. | What is my best running result?
I support Arsenal, sadly. | Which football team do I follow?
The wifi router is behind the bookshelf. | Where's the internet box?
I speak Polish with my grandparents. | Which languages do I know?
I quit smoking on New Year's Day. | When did I stop using cigarettes?
My manager Priya approved the sabbatical. | Who is my boss?
Ticket ZX-4471 is about the broken invoice export. | What was ZX-4471?
I volunteer at the food bank on Saturdays. | Do I do any charity work?
I only drink oat flat whites. | How do I take my coffee?
We're expecting twins in the autumn. | Is a baby on the way?
I owe my brother two thousand euros. | Do I have any debts?
I grow tomatoes and basil on the balcony. | What's in my garden?
Dune is the only novel I've read three times. | What's my favourite book?
I wear size 42 boots. | How big are my feet?
The landlord is raising the rent by ten percent. | Are my housing costs going up?
I was born in Krakow. | What's my home town?"""
TOPICS = (
    "the weekly report, a dinner recipe, the train times, a spreadsheet formula, the weather, "
    "a birthday card, the tax form, a film to watch, my running shoes, the car park fee, a work "
    "email, the food delivery, a book review, the team meeting, a phone plan, the garden fence, "
    "a coffee machine, my travel insurance, the family calendar, a dog video, a football score, "
    "the plane ticket, a language app, the printer, my name badge"
)
WAYS = (
    "Can you help me with {}?|I have a question about {}.|I'm still thinking about {}.|Thanks, "
    "that sorts out {}.|What do you make of {}?|I forgot about {} again.|Let's come back to {} "
    "later.|I don't like {} much.|My friend asked about {}.|I need to deal with {} soon.|Is there "
    "any news on {}?|I spent an hour on {}.|Please summarise {}.|I was wrong about {}.|Who "
    "handles {}?|We argued about {}.|I'm done with {}.|How much time will {} take?|I own up, I "
    "lost {}.|Remind me about {}."
)
TIMED = {
    "yesterday": 1,
    "three days ago": 3,
    "last week": 7,
    "last month": 25,
    "in November": 115,
    "last summer": 230,
    "on 2 April 2024": 344,
}


@pytest.mark.slow
@pytest.mark.parametrize("settings_overrides", [{}])
async def test_paraphrases_and_time_words_find_their_memory(settings, bus):
    chance, pairs = random.Random(1), [line.split(" | ") for line in SAID.splitlines()]
    chatter = [way.format(it) for way, it in product(WAYS.split("|"), TOPICS.split(", "))]
    texts = [*chatter, *(said for said, _ in pairs)]
    episodes = [Episode(text, NOW - timedelta(chance.uniform(0, 365))) for text in texts]
    dishes = ["ramen", "tacos", "risotto", "curry", "paella", "goulash", "sushi"]
    for dish, (words, days) in zip(dishes, TIMED.items(), strict=True):
        episodes.append(Episode(f"I had {dish} at a restaurant.", NOW - timedelta(days - 0.5)))
        pairs.append([episodes[-1].text, f"What did I eat out {words}?"])

    ranks = await ranks_of(settings, bus, episodes, pairs)
    assert sum(rank <= 10 for rank in ranks) >= 0.85 * len(ranks)
    assert max(ranks[-len(TIMED) :]) <= 3


@pytest.mark.slow
@pytest.mark.parametrize("settings_overrides", [{}])
async def test_asides_identifiers_and_repeated_facts_are_found_in_exchanges(settings, bus):
    chance, (texts, pairs) = random.Random(3), workshop.exchanges()
    episodes = [Episode(text, NOW - timedelta(chance.uniform(0, 365))) for text in texts]
    ranks = await ranks_of(settings, bus, episodes, pairs)
    assert sum(rank <= 10 for rank in ranks) >= 0.85 * len(ranks)
    assert max(ranks[-8:-5]) <= 5 and ranks[-5:] == [1] * 5


@pytest.mark.slow
@pytest.mark.parametrize("settings_overrides", [{}])
async def test_long_exchanges_are_found_by_an_aside_and_as_a_whole(settings, bus):
    chance, (texts, pairs) = random.Random(5), homework.exchanges()
    episodes = [Episode(text, NOW - timedelta(chance.uniform(0, 365))) for text in texts]
    ranks = await ranks_of(settings, bus, episodes, pairs)
    assert sum(rank <= 10 for rank in ranks) >= 0.85 * len(ranks)


@pytest.mark.slow
@pytest.mark.parametrize("settings_overrides", [{}])
async def test_todays_talk_buries_no_standing_fact(settings, bus):
    allergy = Fact("I am allergic to peanuts.", valid_from=day(2023))
    today = [Episode(text, NOW) for text in ("The printer is jammed.", "The bus was late.")]
    asked = ["What should I not eat tonight?", "I was wondering what not to eat today."]
    pairs = [(allergy.text, question) for question in asked]
    assert await ranks_of(settings, bus, [allergy, *today], pairs) == [1, 1]


async def ranks_of(settings, bus, episodes, pairs):
    async with guardrail(settings, bus), open_memory(settings, bus) as service:
        for some in batched(episodes, 100):
            await remember(service.memories, ANN, *some)
        ranks = []
        for said, question in pairs:
            found = await recalled(service.memories, ANN, question, 100, now=NOW)
            ranks.append(next((n for n, text in enumerate(found, 1) if said in text), 101))
    first, near = (sum(rank <= most for rank in ranks) for most in (1, 10))
    print(f"{len(episodes)} memories: first {first}, top ten {near}, of {len(ranks)}: {ranks}")
    return ranks
