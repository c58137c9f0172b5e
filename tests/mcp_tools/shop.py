"""One tool with every kind of ending. As a script, it serves that over stdio."""

from pydantic import BaseModel

from tailrace import ToolFailed, ToolRetry, tool


class Receipt(BaseModel):
    order: str
    cents: int


@tool(retries=0)
async def refund(order: str, cents: int) -> Receipt:
    """Refund an order.

    Args:
        order: Its id.
    """
    if order == "gone":
        raise ToolFailed("There is no such order.")
    if order == "busy":
        raise ToolRetry("The bank is busy.", after=7)
    if order == "broken":
        raise KeyError("a detail for developers")
    return Receipt(order=order, cents=cents)


@refund.authorize
def may_refund(cents: int) -> bool:
    return cents <= 5000


if __name__ == "__main__":
    from tailrace.mcp.serving import serve

    serve([refund])
