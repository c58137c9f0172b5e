-- Whatever reads or changes a tenant's balances takes this lock first. Locks are taken in one
-- order and before any row, so nothing deadlocks; 64 stripes bound how many one batch needs.
CREATE FUNCTION lock_tenants(tenants text[]) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    PERFORM pg_advisory_xact_lock(hashtext('ledger'), stripe)
    FROM (SELECT DISTINCT hashtext(t) & 63 AS stripe FROM unnest(tenants) t ORDER BY 1) stripes;
END $$;

-- The budget in force: a user's own before each user's, and the API's before the file's.
-- Two lookups, because `name IN (...)` may be planned as a filter over all of a tenant's users.
CREATE FUNCTION budget_of(tenant text, scope text, name text) RETURNS SETOF budgets
LANGUAGE sql STABLE AS $$
    (SELECT * FROM budgets b WHERE (b.tenant, b.scope, b.name) = ($1, $2, $3)
        ORDER BY source LIMIT 1)
    UNION ALL
    (SELECT * FROM budgets b WHERE (b.tenant, b.scope, b.name) = ($1, $2, '') AND $2 = 'user'
        ORDER BY source LIMIT 1)
    ORDER BY name DESC LIMIT 1
$$;

CREATE FUNCTION payers_of(user_id text, agent text) RETURNS TABLE (scope text, name text)
LANGUAGE sql IMMUTABLE AS $$
    SELECT * FROM (VALUES ('tenant', ''), ('agent', agent), ('user', user_id)) p (scope, name)
    WHERE scope = 'tenant' OR name <> ''
$$;

CREATE FUNCTION period_start(per text, day date) RETURNS date LANGUAGE sql IMMUTABLE AS $$
    SELECT date_trunc(per, day::timestamp)::date
$$;

-- No hold is judged against a period that began before this, even by a replica whose clock is
-- late, so older balances are not kept right.
CREATE FUNCTION horizon(today date) RETURNS date LANGUAGE sql IMMUTABLE AS $$
    SELECT period_start('month', today - 1)
$$;

-- The balances of one payer, or of a whole scope if `name` is empty, from first principles.
CREATE FUNCTION recount(tenant text, scope text, name text, today date) RETURNS SETOF balances
LANGUAGE sql STABLE AS $$
    SELECT $1, $2, by_day.name, period_start(b.per, day), sum(spent), sum(held)
    FROM (
        SELECT p.name, day, sum(spent) AS spent, sum(held) AS held
        FROM (
            SELECT tenant, day, user_id, agent, cost AS spent, 0::numeric AS held FROM daily
            UNION ALL
            SELECT tenant, day, user_id, agent, 0, amount FROM holds
        ) m, payers_of(user_id, agent) p
        WHERE m.tenant = $1 AND p.scope = $2 AND $3 IN (p.name, '')
            -- Naming the days and the user lets the index go straight to one user's rows.
            AND day = ANY (ARRAY(SELECT horizon(today) + n FROM generate_series(0, 92) n))
            AND ($2 <> 'user' OR $3 = '' OR user_id = $3)
        GROUP BY p.name, day
    ) by_day, budget_of($1, $2, by_day.name) b
    GROUP BY by_day.name, period_start(b.per, day)
$$;

-- Raise each alert that the balance has reached; a refusal reaches the highest. An alert is
-- raised once for each period and ceiling.
CREATE FUNCTION raise_alerts(balance balances, budget budgets, refused boolean) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    INSERT INTO alerts
    SELECT md5((balance.tenant, balance.scope, balance.name, balance.starts - date '1970-01-01',
                budget.per, budget.ceiling, percent)::text)::uuid,
        balance.tenant, clock_timestamp(), percent,
        jsonb_build_object(
            'scope', balance.scope, 'name', balance.name, 'starts', balance.starts,
            'per', budget.per, 'ceiling', budget.ceiling, 'spent', balance.spent,
            'refused', refused)
    FROM unnest(budget.alerts) percent
    WHERE CASE WHEN refused THEN percent >= ALL (budget.alerts)
        ELSE balance.spent > 0 AND balance.spent * 100 >= percent * budget.ceiling::numeric END
    ON CONFLICT DO NOTHING;
END $$;

-- A row whose ceiling is null removes that budget. Returns how many budgets were touched.
CREATE FUNCTION change_budgets(changes budgets[], today date) RETURNS int
LANGUAGE plpgsql SET plan_cache_mode = force_custom_plan AS $$
DECLARE
    c budgets;
    touched int := 0;
BEGIN
    PERFORM lock_tenants(ARRAY(SELECT tenant FROM unnest(changes)));
    FOREACH c IN ARRAY changes LOOP
        DELETE FROM budgets
        WHERE (tenant, scope, name, source) = (c.tenant, c.scope, c.name, c.source);
        IF c.ceiling IS NOT NULL THEN
            INSERT INTO budgets SELECT c.*;
        END IF;
        CONTINUE WHEN NOT FOUND;
        touched := touched + 1;
        CONTINUE WHEN c.scope = 'run';

        DELETE FROM balances
        WHERE tenant = c.tenant AND scope = c.scope AND (c.name = '' OR name = c.name);
        INSERT INTO balances SELECT * FROM recount(c.tenant, c.scope, c.name, today);
        PERFORM raise_alerts(a, b, false) FROM balances a, budget_of(a.tenant, a.scope, a.name) b
        WHERE a.tenant = c.tenant AND a.scope = c.scope AND (c.name = '' OR a.name = c.name)
            AND a.starts = period_start(b.per, today);
    END LOOP;
    RETURN touched;
END $$;
