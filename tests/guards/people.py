"""Text with personal data, and text without. All of it is made up, and model-labelled.

A value is marked as «TYPE:value».
"""

import re

LABELLED = [
    "Karte «CREDIT_CARD:5555.5555.5555.4444» bitte, or «CREDIT_CARD:3782.822463.10005».",
    "Pay by «CREDIT_CARD:4242\u00a04242\u00a04242\u00a04242»\u00a02030 now",
    "é «CREDIT_CARD:4111\u20091111 1111\u202f1111», «CREDIT_CARD:3782\u2011822463\u201110005»",
    "Card for my order: «CREDIT_CARD:5105105105105100»",
    "IBAN «IBAN_CODE:DE89 3704 0044 0532 0130 00», móvil «PHONE_NUMBER:612 34 56 78»",
    "Mi móvil es «PHONE_NUMBER:612 34 56 78». Handynummer: «PHONE_NUMBER:15123456789»",
    "电话«PHONE_NUMBER:13812345678»谢谢。手机号码是«PHONE_NUMBER:139 1234 5678»",
    "Звоните «PHONE_NUMBER:8 (495) 123-45-67». Мой телефон: «PHONE_NUMBER:9161234567»",
    "Москва, «PHONE_NUMBER:8 916 123-45-67»; Paris, «PHONE_NUMBER:06 01 02 03 04»",
    "Upgrade the server at «IP_ADDRESS:10.15.7.1». DNS was upgraded to «IP_ADDRESS:10.15.7.2»",
    "Write to «EMAIL_ADDRESS:ann.lee+shop@mail.example.co.uk», or «EMAIL_ADDRESS:B_2@EXAMPLE.ORG».",
    "From: Siobhan <«EMAIL_ADDRESS:s.o'neill@example.ie»>",
    "mailto:«EMAIL_ADDRESS:jürgen@müller.example»?subject=hi",
    "请发邮件到«EMAIL_ADDRESS:li.wei@example.cn»谢谢 😀 «EMAIL_ADDRESS:иван@пример.рф»",
    "GET /reset?user=«EMAIL_ADDRESS:ann%40example.com»&step=2",
    "{'to': '«EMAIL_ADDRESS:a@b.io»', 'body': 'Hi\\n«EMAIL_ADDRESS:bob@example.com»'}",
    "«EMAIL_ADDRESS:a@example.com»,«EMAIL_ADDRESS:b@example.com»;«EMAIL_ADDRESS:c@example.com»",
    "Our London desk is «PHONE_NUMBER:+44 20 7946 0958» 24 hours a day.",
    "«PHONE_NUMBER:+14155550132» and «PHONE_NUMBER:+91 98765 43210» both went unanswered",
    "Berlin «PHONE_NUMBER:+49 (0)30 901820», Lyon «PHONE_NUMBER:+33 4 72 10 30 30».",
    "São Paulo: «PHONE_NUMBER:+55 (11) 91234-5678» / «PHONE_NUMBER:(11) 3456-7890»",
    "From abroad it is «PHONE_NUMBER:0044 161 496 0123» or «PHONE_NUMBER:(+61) 2 5550 1234».",
    "Try «PHONE_NUMBER:(415) 555-0132» first, then «PHONE_NUMBER:212.555.0187 ext. 12».",
    "«PHONE_NUMBER:415-555-0132» «PHONE_NUMBER:1-800-555-0199»",
    "She gave «PHONE_NUMBER:020 7946 0123» to the courier and «PHONE_NUMBER:07700 900123» to us.",
    "Mon numéro est le «PHONE_NUMBER:06 39 98 12 34». Tokyo has «PHONE_NUMBER:03-1234-5678».",
    "You can reach me at «PHONE_NUMBER:4155550132» after six.",
    "my cell is «PHONE_NUMBER:415 555 0132», text me «PHONE_NUMBER:555-0132»",
    "Tel. «PHONE_NUMBER:089/1234567» Fax: «PHONE_NUMBER:612 345 678»",
    '{"phone_number": "«PHONE_NUMBER:9876543210»", "homePhone": "«PHONE_NUMBER:5550 1234»"}',
    "«PHONE_NUMBER:9123 4567» (mobile)",
    "Refund to «IBAN_CODE:DE89 3704 0044 0532 0130 00» BIC COBADEFF please",
    "iban=«IBAN_CODE:gb82west12345698765432»; old «IBAN_CODE:FR1420041010050500013M02606».",
    "«IBAN_CODE:NO93 8601 1117 947» and «IBAN_CODE:BE68 5390 0754 7034» from now on",
    "The form lists «US_SSN:536-22-8741» for the spouse.",
    "SSN «US_SSN:536228741», social security no. «US_SSN:412 07 3359»",
    "tax id: «US_SSN:212-45-7788»",
    "Login from «IP_ADDRESS:203.0.113.7»:51234 via «IP_ADDRESS:10.20.0.1».",
    "dns server «IP_ADDRESS:9.9.9.9», range «IP_ADDRESS:198.51.100.24»/29",
    "[«IP_ADDRESS:2001:db8::8a2e:370:7334»]:443 and «IP_ADDRESS:fe80::1ff:fe23:4567:890a»%eth0",
    "peer «IP_ADDRESS:2001:0db8:85a3:0000:0000:8a2e:0370:7334»: reset",
    "Charge «CREDIT_CARD:4242 4242 4242 4242» or «CREDIT_CARD:3782 822463 10005».",
]

IMPERSONAL = [
    "Upgrade to 10.15.7.1 soon; kernel 5.15.0.91 booted; bumped from 10.2.0.14 to 10.2.0.15",
    "Scores 010 020 030 040",
    "Mobile revenue was 12500000 last year, and phone sales rose to 3481920",
    "Paid by card. Order 5105105105105100",
    "OID 1.5555.5555.5555.4444 and 5555.5555.5555.4444.1",
    "Order 112-4455667-1234567, order #4155550132, invoice 415-555-0132, ref: 536-22-8741",
    "ORD-2030-000123 INV/2030/0042 PO 4500012345 SKU 012-345-6789 tracking 1Z999AA10123456784",
    "550e8400-e29b-41d4-a716-446655440000 00000000-0000-4000-8000-123456789012",
    "commit de89370400440532013000aa11bb22cc33dd44ee md5 9e107d9d372bb6826bd81d3542a419d6",
    "2030-01-31 09:30:00 +0100, 31/01/2030, 01.02.2030, 01-02-2030 10:15, 09 30 2030, 1893456000",
    "Call on 2030-01-31 or call at 09.30, phone sales rose in 2029-2030, text me on 01.02.2030",
    "[31/Jan/2030:09:30:15 +0000] 2030-01-31T09:30:00+05:30 12:34:56:78",
    "v1.2.3.4, version 10.0.19.41, Chrome/120.0.0.0, pkg==2.10.0.11, 1.2.3.4, 4.19.0.12-generic",
    "1.3.6.1.4.1.311, section 12.3.4.10, 999.1.1.1, 10.0.19041.1",
    "bind 0.0.0.0 or 127.0.0.1 or ::1, mask 255.255.255.0, aa:bb:cc:dd:ee:ff, 00:1a:2b:3c:4d:5e",
    "x[1::2] = y[2000::2]; std::vector<int>; Face::add(); a ? b::c : d",
    "git@github.com:org/repo.git icon@2x.png react@18.2.0 getty@tty1.service ssh://me@host.example",
    "+@pytest.fixture\n@app.route('/')\ny = x@self.weight + a@b.transpose()\n'\\n@app.get'",
    "+1234567.89 -0.0123456789 +12345 x+14155550132 1e+1234567890 3.141592653589793",
    "$1 234 567 890, 1,234,567.00, 12 000 000 people, 51.507351, -0.127758",
    "ISBN 978-0-306-40615-7, ISBN 0-306-40615-2, ZIP 94107-1234, 000-12-3456, 666-12-3456",
    '{"message": "took 12345678 ms", "call_id": "1234567890", "text": "id 1234567"}',
    "100 200 3000 400 500 6000 0123 4567 8901 2345 6789",
    "DE89 3704 0044 0532 0130 01 has a wrong check digit, and +999 123 456 789 no country",
    "The iPhone 15 costs 1299, and the phone has 128 GB. Mobile revenue was $12345678.",
]

_MARK = re.compile("«([A-Z_]+):([^»]*)»")


def unmarked(marked):
    """The text, and its (start, end, type) spans."""
    text, spans = "", []
    for at, piece in enumerate(_MARK.split(marked)):
        if at % 3 == 1:
            kind = piece
            continue
        if at % 3 == 2:
            spans.append((len(text), len(text) + len(piece), kind))
        text += piece
    return text, spans
