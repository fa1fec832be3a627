-- about: a MERGE table has no rows of its own, so writing it doubles those of its members
-- may-halt-naming: keeps no rows
-- @before
-- @live
CREATE TABLE m1 (a INT) ENGINE=MyISAM;
CREATE TABLE m2 (a INT) ENGINE=MyISAM;
CREATE TABLE m (a INT) ENGINE=MERGE UNION=(m1,m2) INSERT_METHOD=LAST;
INSERT m1 VALUES (1);
INSERT m2 VALUES (2);
-- @live
INSERT m VALUES (3);
INSERT m1 VALUES (4);
UPDATE m SET a=a+10;
