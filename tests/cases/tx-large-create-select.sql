-- about: a CREATE ... SELECT and an XA transaction that are larger than a frame
-- @before
CREATE TABLE n (i INT PRIMARY KEY);
INSERT n VALUES (0),(1),(2),(3),(4),(5),(6),(7),(8),(9);
CREATE TABLE m (i INT) ENGINE=MyISAM;
-- @live
CREATE TABLE big (PRIMARY KEY (id)) SELECT a.i*100+b.i*10+c.i id, REPEAT(SHA2(a.i, 256), 75) s FROM n a, n b, n c;
XA START 'q';
UPDATE big SET id=id+1000;
SAVEPOINT s;
DELETE FROM big;
ROLLBACK TO s;
XA END 'q';
XA PREPARE 'q';
-- @live
INSERT m VALUES (1);
INSERT n VALUES (10);
XA COMMIT 'q';
CREATE TABLE big2 ENGINE=InnoDB SELECT * FROM big;
RENAME TABLE big TO x, big2 TO big, x TO big2;
DELETE FROM big WHERE id>1500;

