"""Made-up secrets, assembled here so that no scanner finds one in the repository."""

from stdnum import luhn

from tailrace_schemas.checks import Verdict


def redaction(text, *kinds):
    return Verdict("redact", text, kinds, policy="builtin", rule="secrets")


def noise(length):
    return ("a1B2c3D4e5F6g7H8" * 20)[:length]


def card(prefix, length):
    body = (prefix + "7305918264" * 2)[: length - 1]
    return body + luhn.calc_check_digit(body)


def grouped(digits, separator=" "):
    return separator.join(digits[at : at + 4] for at in range(0, len(digits), 4))


def armour(word, label="RSA PRIVATE" + " KEY"):
    return f"-----{word} {label}-----"


VISA = card("4", 16)
KEY = "sk-" + "ant-api03-" + noise(90)
PEM = "\n".join([armour("BEGIN"), noise(64), noise(60) + "+/+/", "Zg==", armour("END")])

SECRETS = [
    ("anthropic_key", KEY),
    ("openai_key", "sk-" + "proj-" + noise(12) + "_-" + noise(12)),
    ("api_key", "sk-" + noise(48)),
    ("api_key", "sk-" + "or-v1-" + noise(64)),
    ("api_key", "gsk" + "_" + noise(52)),
    ("aws_key", "AKIA" + noise(16).upper()),
    ("google_key", "AIza" + noise(35)),
    ("github_token", "ghp" + "_" + noise(36)),
    ("github_token", "github" + "_pat_" + noise(22) + "_" + noise(59)),
    ("gitlab_token", "glpat" + "-" + noise(20)),
    ("slack_token", "xoxb" + "-1234567890-1234567890-" + noise(24)),
    ("stripe_key", "sk" + "_live_" + noise(24)),
    ("webhook_secret", "whsec" + "_" + noise(32)),
    ("huggingface_token", "hf" + "_" + noise(34)),
    ("npm_token", "npm" + "_" + noise(36)),
    ("pypi_token", "pypi" + "-AgE" + noise(80)),
    ("sendgrid_key", "SG" + "." + noise(22) + "." + noise(43)),
    ("shopify_token", "shpat" + "_" + "0a" * 16),
    ("digitalocean_token", "dop" + "_v1_" + "0a" * 32),
    ("vault_token", "hvs" + "." + noise(24)),
    ("nats_seed", "SUA" + "B2" * 27 + "C"),
    ("jwt", "eyJ" + noise(17) + ".eyJ" + noise(30) + "." + noise(43)),
    ("private_key", PEM),
    ("private_key", PEM.replace("\n", "\r\n")),
    ("private_key", PEM.replace("\n", "\\n")),
    ("private_key", PEM.replace("\n", "\nProc-Type: 4,ENCRYPTED\nDEK-Info: AES-128-CBC,0A\n\n", 1)),
    ("private_key", armour("BEGIN") + "\n" + noise(64) + "\n" + noise(30)),
    *(
        ("card", card(prefix, length))
        for prefix, length in [("4", 16), ("55", 16), ("2221", 16), ("37", 15), ("6011", 16)]
    ),
    ("card", grouped(VISA)),
    ("card", grouped(VISA, "-")),
    ("card", grouped(card("4", 19))),
    ("card", "{}{}{}{} {}{}{}{}{}{} {}{}{}{}{}".format(*card("34", 15))),
]

# Known only by where they stand: the kind, the text around the secret, and the secret.
PLACED = [
    ("password", "postgres://app:@@@db:5432/x", "s3cr" + "et"),
    ("password", "redis://:@@@cache", "p@" + "ss%21word"),
    ("password", 'password = "@@"', "hunter" + "2"),
    ("password", "DB_PASSWORD=@@\nDB_PORT=5432", "Tr0ub4" + "dor!3"),
    ("password", "Server=db;Pwd=@@;Pooling=true", noise(10)),
    ("password", "My password: @@.", "hunter" + "22"),
    ("password", "{'passphrase': '@@'}", "correct-horse" + "-battery"),
    ("secret", '{"api_key": "@@"}', noise(32)),
    ("secret", '"{\\"clientSecret\\":\\"@@\\"}"', noise(32)),
    ("secret", "aws_secret_access_key = @@", noise(20) + "/+" + noise(18)),
    ("secret", "GET /x?access_token=@@&page=2", noise(24)),
    ("secret", "X-Api-Key: @@", noise(24)),
    ("azure_key", "AccountName=a;AccountKey=@@;", noise(86) + "=="),
    ("authorization", "Authorization: Basic @@", "dXNlcjpw" + "YXNz"),
    ("authorization", '{"authorization": "bearer @@"}', noise(12)),
    ("authorization", "send Bearer @@ with it", noise(30)),
    ("card", "My card is @@", card("4", 13)),
    ("card", "@@ is my Maestro", card("50", 12)),
    ("card", "cardNumber=@@", card("4", 19)),
    ("card", "card_id: @@", VISA),
    ("card", "ann,7,@@,12/30", VISA),
    ("card", "@@ 12/30", grouped(VISA)),
    ("card", "@@ 1230", grouped(VISA)),
    ("card", "since 2019 @@", grouped(VISA)),
    ("card", "@@ @@", grouped(VISA)),
    ("card", "Pay for my order: @@", grouped(VISA)),
]

INNOCENT = [
    f"Order {VISA} has shipped, and your card was charged.",
    f'{{"orderId": "{VISA}", "tracking_number": "{VISA}"}}',
    f"ORD-{VISA} /orders/{VISA} x{VISA} {VISA}f {VISA}0",
    f"0.{VISA} {VISA}.25 -{VISA} +{card('37', 15)}",
    f"{VISA[:-1]}{(int(VISA[-1]) + 1) % 10} {card('9', 16)} {card('17', 13)} {card('17', 16)}",
    f"{card('4', 13)} is a barcode, and {card('4', 19)} a snowflake",
    f"DE89 {grouped(VISA)} 00",
    f"{grouped(VISA)} 1000 2000 3000 4000 5000",
    f"abcdef12-{grouped(VISA, '-')}-abcd 550e8400-e29b-41d4-a716-446655440000",
    "2030-01-31T09:30:00Z 20300131093000 +44 20 7946 0958 (415) 555-0100",
    "sha256:" + "9f86d081884c7d65" * 4,
    "a task-list-with-many-dashes-in-it, sk-learn-compatible-estimators, risk-" + noise(30),
    "I forgot my password: please reset it. The secret: patience. Bearer of bad news.",
    "password = get_password2(); self.password = password1; api_key=config.v2.api_key",
    "def login(password: str, secret: bytes32, private_key: Ed25519PrivateKey): ...",
    'if password == "' + noise(8) + '": api_key = os.environ["API_KEY"]',
    '{"password": "Password", "api_key": "YOUR_API_KEY", "secret": "${SECRET_1}"}',
    '{"password": "at least 8 characters", "new_password": "********", "secret": "tls-cert"}',
    '{"next_page_token": "' + noise(30) + '", "boarding_pass": "BP123456", "max_tokens": 100000}',
    "private_key: /etc/tls/key1.pem\nPWD=/home/user1",
    "Authorization: Bearer $TOKEN, Authorization: Bearer <token>, Authorization: Basic credentials",
    "https://user:password@host postgres://u:${PASS}@db http://host:8080,ann@example.com",
    f'if line == "{armour("BEGIN")}": read_until("{armour("END")}")',
    "\n".join([armour("BEGIN", "PUBLIC KEY"), noise(64), armour("END", "PUBLIC KEY")]),
    "Ünïcödé 日本語 \ud800 \0",
]
