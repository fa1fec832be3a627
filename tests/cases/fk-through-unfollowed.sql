-- about: a cascade passes from one followed table to another through one that the target lacks
-- @before
CREATE DATABASE fk_through_unfollowed_other;
CREATE TABLE a (id INT PRIMARY KEY);
CREATE TABLE fk_through_unfollowed_other.b (id INT PRIMARY KEY, a INT, FOREIGN KEY (a) REFERENCES fk_through_unfollowed.a(id) ON DELETE CASCADE);
CREATE TABLE c (id INT PRIMARY KEY, b INT, FOREIGN KEY (b) REFERENCES fk_through_unfollowed_other.b(id) ON DELETE CASCADE);
INSERT a VALUES (1),(2);
INSERT fk_through_unfollowed_other.b VALUES (1,1),(2,2);
INSERT c VALUES (1,1),(2,2);
-- @live
DELETE FROM a WHERE id=1;
