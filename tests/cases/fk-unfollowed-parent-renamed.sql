-- about: an unfollowed parent is renamed, which changes the definition of its followed child
-- @before
CREATE DATABASE fk_unfollowed_parent_renamed_other;
CREATE TABLE fk_unfollowed_parent_renamed_other.p (id INT PRIMARY KEY);
CREATE TABLE c (id INT PRIMARY KEY, p INT, FOREIGN KEY (p) REFERENCES fk_unfollowed_parent_renamed_other.p(id));
INSERT fk_unfollowed_parent_renamed_other.p VALUES (1),(2);
INSERT c VALUES (1,1),(2,2);
-- @live
RENAME TABLE fk_unfollowed_parent_renamed_other.p TO fk_unfollowed_parent_renamed_other.q;
DELETE FROM c WHERE id=1;

