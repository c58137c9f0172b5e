"""Images and PDFs, made on the spot."""

from io import BytesIO

from PIL import Image
from pypdf import PdfWriter
from pypdf.generic import DecodedStreamObject, DictionaryObject, NameObject

SIGHTED = {"vision": True, "documents": True}


def saved(image, kind="PNG", **options):
    image.save(buffer := BytesIO(), kind, **options)
    return buffer.getvalue()


def picture(size=(64, 48), kind="PNG", mode="RGB"):
    return saved(Image.new(mode, size), kind)


def named(**entries):
    return DictionaryObject({NameObject(f"/{key}"): value for key, value in entries.items()})


def stream(content, **entries):
    made = DecodedStreamObject()
    made.set_data(content)
    made.update(named(**entries))
    return made.flate_encode()


def pdf(text="Invoice 7", pages=1, repeats=1, password=None):
    """Each page draws its text through a form, `repeats` times."""
    writer = PdfWriter()
    font = named(
        Type=NameObject("/Font"), Subtype=NameObject("/Type1"), BaseFont=NameObject("/Courier")
    )
    drawn = b"BT /F 1 Tf (%b) Tj ET" % text.encode()
    form = stream(drawn, Subtype=NameObject("/Form"), Resources=named(Font=named(F=font)))
    for _ in range(pages):
        page = writer.add_blank_page(612, 792)
        page[NameObject("/Resources")] = named(XObject=named(X=writer._add_object(form)))
        page.replace_contents(stream(b"/X Do\n" * repeats))
    if password:
        writer.encrypt(password)
    writer.write(buffer := BytesIO())
    return buffer.getvalue()
