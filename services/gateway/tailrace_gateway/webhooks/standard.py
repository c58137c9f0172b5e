"""Standard Webhooks: any sender that follows it, and the signatures of our own."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from standardwebhooks.webhooks import (
    EmptyWebhookSecretError,
    Webhook,
    WebhookAsymmetric,
    WebhookVerificationError,
)

from tailrace.errors import ConfigError, RequestError
from tailrace.recorder import SYSTEM_CLOCK
from tailrace_gateway.webhooks.sender import (
    Handshake,
    Happening,
    Headers,
    Reading,
    Sender,
    as_text,
    at,
    payload_in,
    wrongly_signed,
)
from tailrace_schemas.task import is_label

_LONGEST_ACTOR = 200


class Standard(Sender):
    def read(self, headers: Headers, body: bytes, secret: str) -> Reading:
        config = self.config
        with _usable_secret():
            keyed = config.endpoint_id
            verifier = WebhookAsymmetric(keyed, [secret]) if keyed else Webhook(secret)
        if challenge := headers.get("webhook-challenge"):  # Answered unsigned, as the spec asks.
            proof = verifier.endpoint_verification_response(challenge)
            return Handshake(headers={"webhook-challenge-response": proof})
        try:
            verifier.verify(body, dict(headers), json_parse=False)
        except WebhookVerificationError:
            raise wrongly_signed() from None
        payload = payload_in(body)
        event, actor = at(payload, "/type"), _name_at(payload, config.actor_at)
        if config.actor_at is not None and (actor is None or len(actor) > _LONGEST_ACTOR):
            raise RequestError(f"The payload has no name at {config.actor_at} (actor_at).")
        thread = _name_at(payload, config.thread_at)
        text = "" if (found := at(payload, config.text_at)) is None else as_text(found)
        return Happening(
            id=headers["webhook-id"],
            event=event if is_label(event) else "",
            actor=actor,
            names=(actor,) if actor else (),
            text=text,
            said=text,
            payload=payload,
            thread={"id": thread} if thread else {},
            is_own=is_label(event) and event.startswith("tailrace."),
        )


def signed(id: str, body: bytes, secrets: Iterable[str]) -> dict[str, str]:
    """The headers of one attempt."""
    now = SYSTEM_CLOCK.now()
    with _usable_secret():
        signers = [Webhook(secret) for secret in secrets]
    return {
        "webhook-id": id,
        "webhook-timestamp": str(int(now.timestamp())),
        "webhook-signature": " ".join(signer.sign(id, now, body) for signer in signers),
    }


@contextmanager
def _usable_secret() -> Iterator[None]:
    try:
        yield
    except (ValueError, RuntimeError, EmptyWebhookSecretError):
        raise ConfigError(
            "A Standard Webhooks secret is whsec_ and base64, as `tailrace webhooks secret` "
            "prints. With endpoint_id it is a public key: whpk_ and base64."
        ) from None


def _name_at(payload: object, pointer: str | None) -> str | None:
    found = None if pointer is None else at(payload, pointer)
    name = str(found) if type(found) is int else found
    return name if is_label(name) else None
