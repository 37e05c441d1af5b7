-- A second or two of work for SQLite.
CREATE TABLE items AS
  WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n WHERE i < 300000)
  SELECT i, i * 7919 % 1000 AS kind, printf('item %d', i * 104729 % 300007) AS name FROM n;
CREATE INDEX by_name ON items(name);
SELECT count(*), max(total) FROM (SELECT sum(i) AS total FROM items GROUP BY kind);
SELECT count(*) FROM items AS a JOIN items AS b ON a.name = b.name WHERE a.name LIKE '%9%';
