"""What stands before a number often says that it is nobody's card, phone or identity."""

_OF_THINGS = (
    rb"order|invoice|tracking|shipment|parcel|ticket|booking|transaction|serial|reference|ref|sku"
    rb"|imei|ean|gtin|barcode|timestamp|id"
)


def other_label(more: bytes) -> bytes:
    """A pattern for text that ends in the label of a thing's number, or in one of `more`."""
    return (
        rb"(?:(?i:(?:\b|_)(?:%b|%b)s?)|[a-z]I[dD])" % (_OF_THINGS, more)
        + rb"""(?i:[ _-]?(?:number|num|no\.?|id|code))?(?: is)?[ \t\x00"':=#/-]*$"""
    )
