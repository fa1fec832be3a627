-- about: an ALTER that only adds an index copies the table, and so computes its stored columns again
-- @before
CREATE TABLE t (id INT PRIMARY KEY, a INT, g DECIMAL(20,10) AS (a / 3) STORED);
SET sql_mode = '', div_precision_increment = 10;
INSERT INTO t (id, a) VALUES (1, 1);
-- @live
ALTER TABLE t ADD INDEX (a), ALGORITHM = COPY;
