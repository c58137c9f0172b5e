"""Requests of several sentences, with long replies. Synthetic, and model-labelled.

Half of the questions are about an aside, and half about what an exchange was for as a whole.
"""

import random

_ASIDES = """\
I'm colour-blind, so red and green look the same to me. | Is there anything wrong with my eyesight?
My sister is getting married in Lisbon. | Is there a wedding in the family?
I sold my motorbike to pay for the course. | How did I fund my studies?
Our cat knocked the laptop off the desk. | Do I have a pet?
I work nights at a petrol station. | What is my job?
I failed my driving test for the third time. | Do I have a licence?
My flatmate plays the drums until two. | Why can't I sleep?
I grew up on a sheep farm in Wales. | Where did I spend my childhood?
I have been learning to sail on the reservoir. | What are my hobbies?
The dentist took out my wisdom tooth. | Have I had any surgery?
I fast during Ramadan. | What is my religion?
Somebody stole my bicycle outside the library. | Have I been the victim of a crime?"""
# A request, the reply, and a question that no one sentence of them answers.
_MATTERS = """\
My loaf comes out flat. I feed the starter daily. It rises overnight on the counter. | The dough \
has probably gone too far. Try the fridge. Bake when a dent springs back slowly. | \
What went wrong with my sourdough baking?
The loop never ends. I compare two floats for equality. It prints 0.30000000000000004. | Binary \
fractions are inexact. Count with integers. Or compare within a tolerance. | \
Which rounding bug did I have in my program?
The leaves are turning yellow. I water it every day. The pot has no holes. | The roots are \
drowning. Repot it with drainage. Wait until the soil is dry. | Why was my houseplant dying?
They kept the whole deposit. I left the place clean. I have photographs. | Write to them first. \
Ask for an itemised list. Then open a dispute with the scheme. | \
What was my quarrel with a landlord?
It is on Tuesday, with a panel of three. They will ask about weaknesses. I freeze up. | Prepare \
three stories. Say them aloud. Pause before you answer. | \
How was I told to get ready for an interview?
It clicks but won't turn over. The lights are dim. It was minus ten last night. | The battery is \
flat. Use jump leads. Then drive for half an hour. | Why wouldn't the car start?
We have four days and want temples. We land in Osaka. We dislike crowds. | Stay in Kyoto. Go out \
at dawn. Keep a day for Nara. | What was the plan for the Japan holiday?
He is three and screams at bedtime. We have tried stories. He gets up again and again. | Keep one \
routine. Walk him back without talking. It takes about a week. | \
What toddler sleep advice did I get?
I owe on two cards. One charges 29 percent and one 12. I can spare 200 a month. | Pay the dearer \
first. Keep up the minimum on the other. Consider a transfer. | How should I clear my credit debt?
It drips from the spout when closed. It has two handles. I own a spanner. | Shut off the supply. \
Unscrew the head. Replace the rubber washer. | How do I mend a leaking tap?
I have eight weeks. I can manage two kilometres. My shins ache afterwards. | Alternate jogging and \
walking. Rest every other day. Add a tenth each week. | What was my running training schedule?
The bar chords buzz. My hand cramps. The strings sit high. | Have the action lowered. Roll the \
finger a little. Use lighter strings. | What trouble did I have playing guitar?"""
_SUBJECTS = (
    "photosynthesis|the French Revolution|supply and demand|plate tectonics|Hamlet|prime numbers|"
    "the water cycle|the Cold War|natural selection|inflation|electric circuits|the Roman Empire|"
    "probability|the periodic table|climate zones|the immune system|Gothic novels|black holes"
)
_REQUESTS = (
    "I have an essay on {} due soon. Could you outline it? It should have five parts.|"
    "Explain {} in simple words. The lecture lost me halfway. An example would help.|"
    "Quiz me on {}. Start with easy questions. Tell me when I get one wrong.|"
    "Check my notes on {}. I wrote them in a hurry. Point out whatever is missing."
)
_REPLIES = (
    "Begin with a definition of {}.|Most textbooks divide {} into causes and effects.|Examiners "
    "like a concrete example.|A diagram will make {} easier to recall.|Keep each paragraph to one "
    "idea.|A common mistake is to describe {} without explaining it.|End with an open question.|"
    "Go over {} again in two days.|Compare two sources on {}, and say where they differ."
)


def exchanges():
    """The texts, and for each question the words that its answer holds."""
    chance = random.Random(4)

    def exchange(aside=""):
        subject = chance.choice(_SUBJECTS.split("|"))
        request = chance.choice(_REQUESTS.split("|"))
        reply = " ".join(chance.sample(_REPLIES.split("|"), 5))
        return f"user: {request} {aside}\nassistant: {reply}".replace("{}", subject)

    pairs = [line.split(" | ") for line in _ASIDES.splitlines()]
    texts = [exchange() for _ in range(150)] + [exchange(said) for said, _ in pairs]
    for request, reply, question in (line.split(" | ") for line in _MATTERS.splitlines()):
        texts.append(f"user: {request}\nassistant: {reply}")
        pairs.append([request, question])
    return texts, pairs
