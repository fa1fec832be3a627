-- about: a stored column is computed from a TIMESTAMP in a time zone that the binlog does not tell
-- may-halt-naming: time zone
-- @before
-- @live
SET time_zone='+05:00';
CREATE TABLE t (id INT PRIMARY KEY, ts TIMESTAMP NULL, h INT AS (HOUR(ts)) STORED, u INT UNIQUE);
INSERT t (id,ts) VALUES (1,'2020-01-01 10:00:00');
-- @live
SET time_zone='-03:00';
INSERT t (id,ts) VALUES (2,'2020-01-01 10:00:00');
UPDATE t SET u=1 WHERE id=1;
