-- These two run for every call of every run, so each is planned once for a connection. That plan
-- may be made while the tables are empty: they reach rows by key alone, never by a join that the
-- planner could turn round, and scans are switched off.

-- Only a payer of the scope 'share' has a ceiling here.
CREATE TYPE payer AS (tenant text, scope text, name text, ceiling bigint);

CREATE TYPE request AS (
    id text, tenant text, user_id text, agent text, run text, writer text, after bigint,
    amount bigint,
    run_total bigint,  -- What the run will have spent if the call costs the whole amount.
    run_ceiling bigint,
    payers int[],  -- Places in the batch's list of payers.
    shares text[]
);

-- Judge the requests in order. Returns a row for each that is not granted, with the payer whose
-- budget is in the way; none if that is the run's ceiling.
CREATE FUNCTION reserve(requests request[], payers payer[], any_share boolean, moment timestamptz)
RETURNS TABLE (hold text, decision text, payer int, per text, ceiling bigint, spent numeric)
LANGUAGE plpgsql
SET plan_cache_mode = force_generic_plan SET enable_seqscan = off SET enable_bitmapscan = off
AS $$
DECLARE
    today date := moment AT TIME ZONE 'UTC';
    p record;
    r record;
    i int;
    -- By payer, and null for one without a budget.
    pers text[];
    ceilings bigint[];
    spents numeric[];
    rooms numeric[];
    taken bigint[];
    refusing boolean[];
    granted boolean[] := array_fill(false, ARRAY[cardinality(requests)]);
BEGIN
    PERFORM lock_tenants(ARRAY(SELECT tenant FROM unnest(payers)));
    FOR p IN
        SELECT who.ordinality AS n, b.per, b.ceiling,
            coalesce(a.spent, 0) AS spent, coalesce(a.held, 0) AS held
        FROM unnest(payers) WITH ORDINALITY who
        CROSS JOIN budget_of(who.tenant, who.scope, who.name) b
        LEFT JOIN LATERAL (
            SELECT * FROM balances a
            WHERE (a.tenant, a.scope, a.name, a.starts)
                = (who.tenant, who.scope, who.name, period_start(b.per, today))
            LIMIT 1
        ) a ON true
    LOOP
        pers[p.n] := p.per;
        ceilings[p.n] := p.ceiling;
        spents[p.n] := p.spent;
        rooms[p.n] := p.ceiling - p.spent - p.held;
    END LOOP;
    IF any_share THEN
        FOR p IN
            SELECT who.ordinality AS n, who.ceiling,
                coalesce(s.spent, 0) AS spent, coalesce(s.held, 0) AS held
            FROM unnest(payers) WITH ORDINALITY who
            LEFT JOIN LATERAL (
                SELECT * FROM shares s WHERE (s.tenant, s.id) = (who.tenant, who.name) LIMIT 1
            ) s ON true
            WHERE who.scope = 'share'
        LOOP
            ceilings[p.n] := p.ceiling;
            spents[p.n] := p.spent;
            rooms[p.n] := p.ceiling - p.spent - p.held;
        END LOOP;
    END IF;

    FOR r IN
        SELECT q.ordinality AS n, q.id, q.amount, q.run_total, q.payers,
            coalesce((
                SELECT b.ceiling FROM budgets b
                WHERE (b.tenant, b.scope, b.name, b.source) = (q.tenant, 'run', q.run, 'api')
            ), q.run_ceiling) AS run_ceiling
        FROM unnest(requests) WITH ORDINALITY q
        -- One that is open, or already settled, was granted before.
        WHERE (SELECT true FROM holds h WHERE h.id = q.id) IS NULL
            AND (SELECT true FROM entries e WHERE e.hold = q.id) IS NULL
    LOOP
        decision := NULL;
        IF r.run_total > r.run_ceiling THEN
            decision := 'refused';
            payer := NULL;
        ELSE
            FOREACH i IN ARRAY r.payers LOOP
                IF r.amount > rooms[i] THEN
                    payer := i;
                    decision := 'wait';
                    IF spents[i] + r.amount > ceilings[i] THEN
                        decision := 'refused';
                        refusing[i] := true;
                        EXIT;
                    END IF;
                END IF;
            END LOOP;
        END IF;

        IF decision IS NULL THEN
            granted[r.n] := true;
            FOREACH i IN ARRAY r.payers LOOP
                CONTINUE WHEN rooms[i] IS NULL;
                rooms[i] := rooms[i] - r.amount;
                taken[i] := coalesce(taken[i], 0) + r.amount;
            END LOOP;
        ELSE
            hold := r.id;
            per := pers[payer];
            ceiling := coalesce(ceilings[payer], r.run_ceiling);
            spent := spents[payer];
            RETURN NEXT;
        END IF;
    END LOOP;

    INSERT INTO holds
    SELECT id, tenant, user_id, agent, run, writer, after, amount, today, moment, moment, shares
    FROM unnest(requests) WITH ORDINALITY WHERE granted[ordinality];
    IF taken IS NOT NULL THEN
        INSERT INTO balances AS a
        SELECT tenant, scope, name, period_start(pers[ordinality], today), 0, taken[ordinality]
        FROM unnest(payers) WITH ORDINALITY WHERE taken[ordinality] > 0 AND scope <> 'share'
        ON CONFLICT (tenant, scope, name, starts) DO UPDATE SET held = a.held + excluded.held;
    END IF;
    IF any_share THEN
        INSERT INTO shares AS s (tenant, id, held, made_at, examined_at)
        SELECT tenant, name, taken[ordinality], moment, moment
        FROM unnest(payers) WITH ORDINALITY WHERE taken[ordinality] > 0 AND scope = 'share'
        ON CONFLICT (tenant, id) DO UPDATE SET held = s.held + excluded.held;
    END IF;
    IF refusing IS NOT NULL THEN
        PERFORM raise_alerts(
            (who.tenant, who.scope, who.name, period_start(b.per, today), spents[ordinality], 0),
            b, true)
        FROM unnest(payers) WITH ORDINALITY who, budget_of(who.tenant, who.scope, who.name) b
        WHERE refusing[ordinality];
    END IF;
END $$;

-- A trigger, so that a hold with no shares pays nothing for them. It fires once the statement that
-- ended the hold is over, and so sees the entry that the same statement made.
CREATE FUNCTION settle_shares() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    UPDATE shares SET held = held - OLD.amount,
        spent = spent + coalesce((SELECT cost FROM entries WHERE hold = OLD.id), 0)
    WHERE tenant = OLD.tenant AND id = ANY (OLD.shares);
    RETURN NULL;
END $$;

CREATE TRIGGER settle_shares AFTER DELETE ON holds
FOR EACH ROW WHEN (OLD.shares IS NOT NULL) EXECUTE FUNCTION settle_shares();

-- Not the table's own row type, which a later release could widen under this one's replicas.
CREATE TYPE charge AS (
    hold text COLLATE "C", tenant text, user_id text, agent text, version text, run text, kind text,
    item text, estimated boolean, cost bigint, input_tokens bigint, output_tokens bigint,
    cache_read_tokens bigint, cache_write_tokens bigint, time timestamptz, position bigint,
    partition int, day date
);

-- End these tenants' holds, and enter the charges. A hold that ends with no charge is released.
CREATE FUNCTION settle(tenants text[], ending text[], charges charge[]) RETURNS void
LANGUAGE plpgsql
SET plan_cache_mode = force_generic_plan SET enable_seqscan = off SET enable_bitmapscan = off
AS $$
DECLARE
    moved record;
BEGIN
    PERFORM lock_tenants(tenants);
    FOR moved IN
        WITH ended AS (
            DELETE FROM holds WHERE id = ANY (ending) RETURNING tenant, user_id, agent, day, amount
        ), entered AS (
            INSERT INTO entries
            SELECT hold, tenant, user_id, agent, version, run, kind, item, estimated, cost,
                input_tokens, output_tokens, cache_read_tokens, cache_write_tokens,
                time, position, partition,
                coalesce((SELECT day FROM holds WHERE id = c.hold), (time AT TIME ZONE 'UTC')::date)
            FROM unnest(charges) c
            ON CONFLICT DO NOTHING RETURNING *
        ), summed AS (
            INSERT INTO daily AS d
            SELECT tenant, day, user_id, agent, version, kind, item, count(*), sum(cost),
                coalesce(sum(cost) FILTER (WHERE estimated), 0), sum(input_tokens),
                sum(output_tokens), sum(cache_read_tokens), sum(cache_write_tokens)
            FROM entered GROUP BY tenant, day, user_id, agent, version, kind, item
            ON CONFLICT (tenant, day, user_id, agent, version, kind, item) DO UPDATE SET
                calls = d.calls + excluded.calls,
                cost = d.cost + excluded.cost,
                estimated = d.estimated + excluded.estimated,
                input_tokens = d.input_tokens + excluded.input_tokens,
                output_tokens = d.output_tokens + excluded.output_tokens,
                cache_read_tokens = d.cache_read_tokens + excluded.cache_read_tokens,
                cache_write_tokens = d.cache_write_tokens + excluded.cache_write_tokens
        ), by_payer AS (
            SELECT tenant, scope, name, day, sum(spent) AS spent, sum(held) AS held
            FROM (
                SELECT tenant, user_id, agent, day, cost AS spent, 0 AS held FROM entered
                UNION ALL
                SELECT tenant, user_id, agent, day, 0, -amount FROM ended
            ) m, payers_of(user_id, agent)
            GROUP BY tenant, scope, name, day
        ), balanced AS (
            INSERT INTO balances AS a
            SELECT m.tenant, m.scope, m.name, period_start(b.per, day), sum(spent), sum(held)
            FROM by_payer m, budget_of(m.tenant, m.scope, m.name) b GROUP BY 1, 2, 3, 4
            ON CONFLICT (tenant, scope, name, starts) DO UPDATE
            SET spent = a.spent + excluded.spent, held = a.held + excluded.held
            RETURNING a AS balance, tenant, scope, name, spent
        )
        SELECT balance, b AS budget FROM balanced a, budget_of(a.tenant, a.scope, a.name) b
        WHERE div(a.spent * 100, greatest(b.ceiling, 1)) >= ANY (b.alerts)
    LOOP
        PERFORM raise_alerts(moved.balance, moved.budget, false);
    END LOOP;
END $$;
