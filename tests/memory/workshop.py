"""A bakery owner's exchanges with an assistant. Synthetic, and model-labelled.

Unlike the year of small talk, it has whole exchanges, answers in the middle of other matters,
identifiers that look alike, and answers that were given many times over.
"""

import random

_ONCE = """\
The deck oven's thermostat reads fifteen degrees too low. | Is any equipment miscalibrated?
Our lease runs out at the end of next September. | When must we renew the premises?
Marek can't work Sundays because of church. | Who is unavailable at weekends?
We switched to stoneground rye from Holt Mill. | Who supplies our flour?
The inspector gave us four stars and flagged the hand basin. | How did the hygiene visit go?
The van failed its test on worn brakes. | What's wrong with our vehicle?
I borrowed forty thousand from the credit union. | How was the business financed?
Cardamom buns outsell everything else two to one. | What's our most popular product?
Unsold loaves go to the night shelter. | What happens to leftovers?
The spare key is with the florist next door. | How do I get in if I'm locked out?
We found mouse droppings behind the sacks. | Have we had pests?
The Grand Hotel still hasn't settled its account. | Which customer owes us money?
Lena scalded her wrist on the steam vent. | Has anyone been hurt at work?
A chain is opening a branch across the street. | Do we have competitors?
The cellar flooded in the storm and ruined the sugar. | Was there any water damage?
The local paper ran a feature on our croissants. | Have we had press coverage?
I plan to hand the shop to my niece when I'm sixty. | Who takes over when I retire?
Apprentices start on twelve pounds an hour. | What do trainees earn?"""
_REPEATED = {
    "Which allergen must we keep out?": "Remember, no sesame may ever come into the kitchen.",
    "What time do we open?": "As always, the doors are unlocked at half past six.",
    "Who does our bookkeeping?": "Send the figures to Odile, our accountant, as usual.",
}
_TASKS = (
    "Draft a post about|Work out the cost of|Write a label for|Scale up the recipe for|Suggest a "
    "price for|Plan tomorrow's batch of|Answer a customer who asked about|Find a better photo of"
)
_GOODS = (
    "baguettes|seeded rolls|lemon tarts|focaccia|wedding cakes|rye loaves|mince pies|brownies|"
    "croissants|bagels|scones|gift boxes"
)
_ASIDES = (
    "It's been a long morning.|The shop is busy.|Keep it short.|The staff are waiting on me.|"
    "Same as before.|No rush.|The oven is on, so be quick.|Customers keep asking.|||"
)
_REPLIES = (
    "Here is a first draft.|Done, tell me if it needs changes.|I have put it in the shared folder.|"
    "That is ready for you to check.|I need the quantities first.|I'll keep that in mind."
)


def exchanges():
    """The texts, and for each question the words that its answer holds."""
    chance = random.Random(2)

    def exchange(*more):
        task, goods, aside, reply = (
            chance.choice(each.split("|")) for each in (_TASKS, _GOODS, _ASIDES, _REPLIES)
        )
        parts = [f"{task} the {goods}.", *(more or [aside])]
        chance.shuffle(parts)
        return f"User: {' '.join(parts).strip()}\nAssistant: {reply}"

    pairs = [line.split(" | ") for line in _ONCE.splitlines()]
    texts = [exchange() for _ in range(250)] + [exchange(said) for said, _ in pairs]
    for question, said in _REPEATED.items():
        texts += [exchange(said) for _ in range(12)]
        pairs.append([said, question])
    orders = [f"PO-{number}" for number in chance.sample(range(7100, 7200), 30)]
    texts += [exchange(f"It is for order {order}.") for order in orders]
    return texts, pairs + [[order, f"What was {order} for?"] for order in orders[:5]]
