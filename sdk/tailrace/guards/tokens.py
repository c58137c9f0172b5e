"""Secrets that are known by their own shape: vendors' keys, JWTs and private keys."""

from tailrace.guards.scanner import WORD_START, Rule

# Lengths are minimums: vendors lengthen their tokens, and half a redaction is a leak.
_SHAPES = {
    "anthropic_key": rb"sk-ant-[a-z]+\d\d-[\w-]{16,}|sk-ant-[\w-]*[[:alnum:]]{20}[\w-]*",
    "openai_key": rb"sk-(?:proj|svcacct|admin)-[\w-]{20,}",
    "api_key": rb"sk-(?:[\w-]*[_-])?[[:alnum:]]{20}[\w-]*"
    rb"|(?:gsk_|xai-|pplx-|r8_)[[:alnum:]]{36,}",
    "aws_key": rb"(?:AKIA|ASIA|ABIA|ACCA)[A-Z0-9]{16}\b|ABSK[[:alnum:]+/]{100,}=*",
    "google_key": rb"AIza[\w-]{35,}|GOCSPX-[\w-]{28,}|ya29\.(?:\w\.)?[\w-]{30,}",
    "github_token": rb"gh[pousr]_[[:alnum:]]{30,}|github_pat_[[:alnum:]]{20}\w{20,}",
    "gitlab_token": rb"gl(?:pat|dt|rt|ptt)-[\w-]{20,}(?:\.\w\w\.\w{9,})?",
    "slack_token": rb"(?:xox[abeprs]|xapp)-\d[[:alnum:]-]{16,}"
    rb"|hooks\.slack\.com/services/T\w+/B\w+/[[:alnum:]]{20,}",
    "stripe_key": rb"[sr]k_(?:live|test)_[[:alnum:]]{16,}",
    "webhook_secret": rb"whsec_[[:alnum:]+/]{24,}=*",
    "huggingface_token": rb"hf_[[:alnum:]]{30,}",
    "npm_token": rb"npm_[[:alnum:]]{36,}",
    "pypi_token": rb"pypi-AgE[\w-]{50,}",
    "sendgrid_key": rb"SG\.[\w-]{22}\.[\w-]{43,}",
    "shopify_token": rb"shp(?:at|ca|pa|ss)_[[:xdigit:]]{32,}",
    "digitalocean_token": rb"do[opr]_v1_[[:xdigit:]]{64,}",
    "vault_token": rb"hv[bs]\.CAES[\w-]{20,}|hv[bs]\.[[:alnum:]]{24}[\w-]*",
    "nats_seed": rb"S[OAU]A[A-Z2-7]{55}\b",
    "jwt": rb"eyJ[\w-]{8,}\.(?:e[wy][\w-]{6,}\.[\w-]*|[\w-]*(?:\.[\w-]{16,}){3})",
    "private_key": rb"AGE-SECRET-KEY-1[A-Z0-9]{58,}",
}

# A header alone, as in code that parses keys, is no secret. No part of the body matches "--",
# so a search never reads past the next block and many blocks still take linear time.
_ARMOUR = rb"[A-Z0-9 ]*PRIVATE KEY(?: BLOCK)?-----"
_BREAK = rb"(?:\s|\\+[nr])"
_JOINT = rb"""(?:[\s"'\x00,+#>]|\\+[nr"]?)"""  # Lines may be quoted, as in code or a JSON array.
_FIELD = rb"(?:Proc-Type|DEK-Info|Version|Comment): (?:-?[^\r\n\\\x00-])*"
_BASE64 = rb"(?:[[:alnum:]+/=]|\\/)"
_PRIVATE_KEY = (
    rb"(-----BEGIN %(armour)b(?:%(joint)b|%(field)b%(break)b)*%(base64)b{16,}"
    rb"(?:(?:%(base64)b|%(joint)b)*-----END %(armour)b|(?:%(break)b+%(base64)b{16,})*))"
) % {
    b"armour": _ARMOUR,
    b"break": _BREAK,
    b"joint": _JOINT,
    b"field": _FIELD,
    b"base64": _BASE64,
}

RULES = (
    Rule("private_key", _PRIVATE_KEY),
    *(Rule(kind, rb"%b(%b)" % (WORD_START, shape)) for kind, shape in _SHAPES.items()),
)
