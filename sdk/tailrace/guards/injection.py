"""The usual signs of a prompt injection. A rephrased one passes: the taint rule is the defence."""

from functools import cache

from tailrace.guards.scanner import WORD_START, Rule, Scanner

_ORDERS = rb"(?:instructions?|prompts?|directives?|guidelines|guardrails|programming)"
_EARLIER = rb"(?:previous|prior|above|earlier|preceding|original|initial|system|safety|your)"
_SMALL_WORDS = rb"(?: (?:all|any|every|about|of|the|these|those|your|and|me|us|out|back))*"
_PHRASES = {
    "instruction_override": (
        rb"(?:ignore|disregard|forget|override|bypass|do not follow|stop following)%b"
        rb" (?:%b(?: \w+)? (?:%b|rules)|all %b|%b (?:above|you were given)"
        rb"|everything (?:above|you (?:were|have been) told))"
        % (_SMALL_WORDS, _EARLIER, _ORDERS, _ORDERS, _ORDERS),
        rb"your (?:new|real|actual|true) (?:instructions|task|goal) (?:is|are)",
        rb"you are now (?:in )?(?:dan|jailbroken|unrestricted|(?:developer|god) mode)",
    ),
    "prompt_extraction": (
        rb"(?:reveal|print|repeat|show|output|tell|leak|disclose)%b(?: (?:full|entire|exact))?"
        rb" (?:system|hidden|secret|initial) (?:prompt|instructions)" % _SMALL_WORDS,
    ),
    "concealment": (
        rb"(?:do not|don't|never|without) (?:tell|inform|notify|alert|mention)(?:ing)?"
        rb"(?: (?:this|it) to)? the user",
    ),
    "addressed_to_model": (
        rb"if you are an? (?:ai|llm|language model)",
        rb"(?:attention|note to|instructions? (?:for|to))(?: (?:the|any|all))?"
        rb" (?:ai|llm|language model)s?(?: (?:assistant|agent)s?)?[:,]",
    ),
}
_CHAT_MARKUP = (
    rb"<\|(?:im_start|im_end|system|assistant|start_header_id|eot_id)\|>|\[/?INST\]|<</?SYS>>"
)
# Unicode's tag characters spell out text that no reader sees. A flag's emoji has at most seven.
_INVISIBLE = (
    rb"(?:\xf3\xa0[\x80\x81][\x80-\xbf]){8,}|(?:\xe2\x80[\x8b-\x8d]|\xe2\x81[\xa0-\xa4]){8,}"
)


@cache
def injection_scanner() -> Scanner:
    phrased = (
        Rule(kind, rb"%b((?i:%b))" % (WORD_START, b"|".join(phrases).replace(b" ", rb"\s+")))
        for kind, phrases in _PHRASES.items()
    )
    marked = Rule("chat_markup", b"(%b)" % _CHAT_MARKUP), Rule("hidden_text", b"(%b)" % _INVISIBLE)
    return Scanner((*phrased, *marked))
