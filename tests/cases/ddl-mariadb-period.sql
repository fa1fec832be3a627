-- about: a table with a period in its primary key is built anew
-- servers: mariadb
-- @before
CREATE TABLE t (id INT, s DATE, e DATE, v INT, PERIOD FOR p(s,e), PRIMARY KEY (id, p WITHOUT OVERLAPS));
INSERT t VALUES (1,'2020-01-01','2021-01-01',0);
-- @live
UPDATE t FOR PORTION OF p FROM '2020-03-01' TO '2020-04-01' SET v=1;
DELETE FROM t FOR PORTION OF p FROM '2020-02-01' TO '2020-03-15';
ALTER TABLE t ADD n INT AUTO_INCREMENT UNIQUE;
