"""What stands before a number often says that it is nobody's card, phone or identity."""

_OF_THINGS = (
    rb"order|invoice|tracking|shipment|parcel|ticket|booking|transaction|serial|reference|ref|sku"
    rb"|imei|ean|gtin|barcode|timestamp|id"
)
AFTER_LABEL = b" \t\0\"':=#/-"
"""What may stand between a label and its number."""


def other_label(more: bytes, then: bytes = b"$") -> bytes:
    """A pattern for the label of a thing's number, or one of `more`, and what follows it."""
    return rb"(?:(?i:(?:\b|_)(?:%b|%b)s?)|[a-z]I[dD])" % (
        _OF_THINGS,
        more,
    ) + rb"(?i:[ _-]?(?:number|num|no\.?|id|code))?(?: is)?[%b]*%b" % (AFTER_LABEL, then)
