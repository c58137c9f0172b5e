-- An erasure can leave these tables empty, and ANALYZE then keeps the statistics that they had.
ALTER TABLE holds ALTER user_id SET STATISTICS 0;
ALTER TABLE alerts ALTER data SET STATISTICS 0;
ALTER TABLE budgets ALTER name SET STATISTICS 0;
