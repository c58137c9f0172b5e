-- The planner's statistics quote values, and ANALYZE leaves them as they were once a table is empty.
-- No plan depends on these columns, so none are kept of them.
ALTER TABLE collections ALTER user_id SET STATISTICS 0;
ALTER TABLE metered_calls ALTER user_id SET STATISTICS 0;
ALTER TABLE documents ALTER title SET STATISTICS 0, ALTER body SET STATISTICS 0,
    ALTER metadata SET STATISTICS 0, ALTER source SET STATISTICS 0;
ALTER TABLE chunks ALTER section SET STATISTICS 0, ALTER body SET STATISTICS 0,
    ALTER terms SET STATISTICS 0, ALTER vector SET STATISTICS 0;
ALTER TABLE memories ALTER subject SET STATISTICS 0, ALTER predicate SET STATISTICS 0,
    ALTER object SET STATISTICS 0, ALTER source SET STATISTICS 0;
ALTER TABLE statements ALTER body SET STATISTICS 0, ALTER subject SET STATISTICS 0,
    ALTER predicate SET STATISTICS 0, ALTER object SET STATISTICS 0, ALTER source SET STATISTICS 0;
ALTER TABLE relations ALTER subject SET STATISTICS 0, ALTER predicate SET STATISTICS 0,
    ALTER object SET STATISTICS 0;
ALTER TABLE profile_fields ALTER name SET STATISTICS 0, ALTER value SET STATISTICS 0;
ALTER TABLE working ALTER key SET STATISTICS 0, ALTER value SET STATISTICS 0;
ALTER TABLE vocabulary ALTER term SET STATISTICS 0, ALTER definition SET STATISTICS 0,
    ALTER synonyms SET STATISTICS 0;
