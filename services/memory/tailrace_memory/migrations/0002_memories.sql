-- `scope` and `person` are digests. A row's person is whose it is: the user of a user's scope,
-- or in a shared scope the user whose run wrote it. It is empty for the product's own.

-- The text is a document in the scope's hidden collection, which gives it keywords and a vector.
CREATE TABLE memories (
    collection    bigint NOT NULL,
    id            text COLLATE "C" NOT NULL,
    tenant        text COLLATE "C" NOT NULL,
    person        text COLLATE "C" NOT NULL,
    kind          text NOT NULL,
    subject       text,
    predicate     text,
    object        text,
    slot          text COLLATE "C",  -- Of the subject and predicate.
    claim         text COLLATE "C" NOT NULL,  -- Equal for facts that say the same.
    valid_from    timestamptz NOT NULL,
    valid_until   timestamptz,
    superseded_by text,
    stated_at     timestamptz NOT NULL,  -- When it was last said; relevance decays from then.
    run           text,
    source        text NOT NULL,
    trusted       boolean NOT NULL,
    statement     text COLLATE "C",  -- The one whose words a fact has.
    PRIMARY KEY (collection, id),
    FOREIGN KEY (collection, id) REFERENCES documents ON DELETE CASCADE
);
CREATE INDEX memories_in_slot ON memories (collection, slot) WHERE slot IS NOT NULL;
CREATE INDEX memories_alike ON memories (collection, claim);
CREATE INDEX memories_in_time ON memories (collection, kind, valid_from);
CREATE INDEX memories_of_person ON memories (tenant, person);

-- Each time that a fact was stated, as it was stated. The facts in `memories` follow from these.
CREATE TABLE statements (
    collection  bigint NOT NULL REFERENCES collections ON DELETE CASCADE,
    id          text COLLATE "C" NOT NULL,
    claim       text COLLATE "C" NOT NULL,
    person      text COLLATE "C" NOT NULL,
    trusted     boolean NOT NULL,
    many        boolean NOT NULL,
    valid_from  timestamptz NOT NULL,
    valid_until timestamptz,
    said_at     timestamptz NOT NULL,
    place       int NOT NULL,
    slot        text COLLATE "C",
    body        text NOT NULL,
    subject     text,
    predicate   text,
    object      text,
    run         text,
    source      text NOT NULL,
    PRIMARY KEY (collection, id)
);
CREATE INDEX statements_in_slot ON statements (collection, slot, many) WHERE slot IS NOT NULL;
CREATE INDEX statements_alike ON statements (collection, claim);

-- A time for which a claim was replaced by name, or superseded by a fact since forgotten.
CREATE TABLE endings (
    collection  bigint NOT NULL REFERENCES collections ON DELETE CASCADE,
    claim       text COLLATE "C" NOT NULL,
    valid_from  timestamptz NOT NULL,
    valid_until timestamptz,
    successor   text
);
CREATE INDEX endings_of_claim ON endings (collection, claim);

CREATE TABLE relations (
    scope       text COLLATE "C" NOT NULL,
    fact        text COLLATE "C" NOT NULL,
    tenant      text COLLATE "C" NOT NULL,
    person      text COLLATE "C" NOT NULL,
    head        text COLLATE "C" NOT NULL,
    tail        text COLLATE "C" NOT NULL,
    subject     text NOT NULL,
    predicate   text NOT NULL,
    object      text NOT NULL,
    valid_from  timestamptz NOT NULL,
    valid_until timestamptz,
    PRIMARY KEY (scope, fact)
);
CREATE INDEX relations_from ON relations (scope, head);
CREATE INDEX relations_to ON relations (scope, tail);
CREATE INDEX relations_of_person ON relations (tenant, person);

CREATE TABLE profile_fields (
    scope   text COLLATE "C" NOT NULL,
    name    text COLLATE "C" NOT NULL,
    tenant  text COLLATE "C" NOT NULL,
    person  text COLLATE "C" NOT NULL,
    value   text NOT NULL,
    trusted boolean NOT NULL,
    PRIMARY KEY (scope, name)
);
CREATE INDEX profile_fields_of_person ON profile_fields (tenant, person);

CREATE TABLE working (
    scope      text COLLATE "C" NOT NULL,
    key        text COLLATE "C" NOT NULL,
    tenant     text COLLATE "C" NOT NULL,
    person     text COLLATE "C" NOT NULL,
    value      text NOT NULL,
    trusted    boolean NOT NULL,
    expires_at timestamptz NOT NULL,
    PRIMARY KEY (scope, key)
);
CREATE INDEX working_of_person ON working (tenant, person);
CREATE INDEX working_expiry ON working (expires_at);

CREATE TABLE vocabulary (
    tenant      text COLLATE "C" NOT NULL,
    key         text COLLATE "C" NOT NULL,
    term        text NOT NULL,
    definition  text NOT NULL,
    synonyms    text[] NOT NULL,
    first_words text[] NOT NULL,  -- Of the term and its synonyms, each with the tenant before it.
    PRIMARY KEY (tenant, key)
);
CREATE INDEX vocabulary_by_word ON vocabulary USING gin (first_words);

-- The writes that have been made. It holds no text and names nobody, so it outlives an erasure.
CREATE TABLE receipts (
    id      text COLLATE "C" PRIMARY KEY,
    answer  text NOT NULL,
    made_at timestamptz NOT NULL DEFAULT now()
);
CREATE INDEX receipts_by_age ON receipts (made_at);

-- An empty person stands for everyone, and an empty scope for all scopes.
CREATE TABLE tombstones (
    tenant text COLLATE "C" NOT NULL,
    person text COLLATE "C" NOT NULL,
    scope  text COLLATE "C" NOT NULL,
    at     timestamptz NOT NULL,
    PRIMARY KEY (tenant, person, scope)
);
CREATE INDEX erasures ON tombstones (at) WHERE scope = '';
