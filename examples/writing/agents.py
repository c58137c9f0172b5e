"""A writer that has each draft judged by another agent, until one passes."""

from pydantic import BaseModel, Field

from tailrace import Agent, Budget


class Draft(BaseModel):
    text: str


class Review(BaseModel):
    approved: bool
    notes: list[str] = Field(description="What to change. Empty if the draft is approved.")


class Announcement(BaseModel):
    text: str
    drafts: int = Field(description="How many were reviewed.")


reviewer = Agent(
    "reviewer",
    description="It judges a draft against the house style.",
    model="smart",
    instructions=(
        "You review announcements. Approve one only if it has at most 25 words and no "
        "exclamation mark. Otherwise give a note for each fault."
    ),
    input=Draft,
    output=Review,
)

writer = Agent(
    "writer",
    model="smart",
    instructions=(
        "You write a short announcement of the news that you are given. Send each draft to the "
        "reviewer, and revise it by the notes until it is approved."
    ),
    # Each call is a child run. If one fails, so does the writer.
    tools=[reviewer.as_tool(on_failure="fail")],
    output=Announcement,
    max_steps=6,
    budget=Budget(usd="0.50"),  # For the writer and all of its reviews together.
)
