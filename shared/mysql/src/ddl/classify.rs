//! Tells statements apart by their first words.

use std::collections::BTreeSet;

use rowbus_model::ddl::Rows;
use rowbus_model::{Effect, TableName};

use super::alter::alter_table;
use super::lexer::Token;
use super::parser::Parser;
use super::{SEQUENCE, Statement, VERSIONED, Xid};

/// What follows `CREATE`, `ALTER` or `DROP` when no base table is meant. The first three open views and routines.
const OTHER_OBJECTS: &str = "ALGORITHM|DEFINER|SQL|VIEW|JSON|MATERIALIZED|PROCEDURE|FUNCTION|AGGREGATE|PACKAGE|LIBRARY|\
                             TRIGGER|EVENT|USER|ROLE|MASKING|SERVER|TABLESPACE|UNDO|LOGFILE|INSTANCE|RESOURCE|\
                             TEMPORARY";

const HARMLESS: &str = "GRANT|REVOKE|ANALYZE|OPTIMIZE|CHECK|FLUSH|RELEASE|INSTALL|UNINSTALL";

/// A call of a stored function that writes is logged as `SELECT` or `DO`.
const WRITES: &str = "INSERT|REPLACE|UPDATE|DELETE|LOAD|WITH|SELECT|DO|CALL";

pub(super) enum Class {
    Ddl(Effect),
    Other(Statement),
}

impl Class {
    pub fn unsupported(table: TableName, why: &str) -> Self {
        Self::Other(Statement::Unsupported { table, why: why.to_owned() })
    }
}

/// None if the statement is not understood.
pub(super) fn classify(mut sql: Parser) -> Option<Class> {
    while sql.eat("SET STATEMENT") {
        while !sql.eat("FOR") {
            sql.skip_term()?;
        }
    }
    if sql.eat("CREATE") {
        return create(sql);
    }
    if sql.eat("ALTER") {
        return alter(sql);
    }
    if sql.eat("DROP") {
        return drop(sql);
    }
    let effect = if sql.eat("RENAME TABLE|TABLES") {
        sql.eat("IF EXISTS");
        Effect::Rename(sql.list(rename_pair)?)
    } else if sql.eat("TRUNCATE") {
        sql.eat("TABLE");
        Effect::Truncate(sql.table()?)
    } else if sql.eat("REPAIR TABLE|TABLES") {
        let mut others = sql.list(Parser::table)?;
        Effect::Alter { table: others.remove(0), rows: Rows::Unrepeatable, rename_to: None, others, permutes: false }
    } else {
        return other(sql).map(Class::Other);
    };
    Some(Class::Ddl(effect))
}

fn other(mut sql: Parser) -> Option<Statement> {
    let harmless = [HARMLESS, "SET PASSWORD|DEFAULT|ROLE", "RENAME USER", "REPAIR VIEW"];
    Some(if sql.peek().is_none() || harmless.iter().any(|phrase| sql.sees(phrase)) {
        Statement::Harmless
    } else if sql.eat(WRITES) {
        write(sql)?
    } else if sql.eat("BEGIN") || sql.eat("START TRANSACTION") {
        Statement::Begin
    } else if sql.eat("COMMIT") {
        Statement::Commit
    } else if sql.eat("SAVEPOINT") {
        Statement::Savepoint(sql.name()?.to_lowercase())
    } else if sql.eat("ROLLBACK TO") {
        Statement::RollbackTo(sql.name()?.to_lowercase())
    } else if sql.eat("ROLLBACK") {
        Statement::Rollback
    } else if sql.eat("XA START") {
        Statement::XaStart(xid(sql)?)
    } else if sql.eat("XA END") {
        Statement::XaEnd
    } else if sql.eat("XA COMMIT") {
        Statement::XaCommit(xid(sql)?)
    } else if sql.eat("XA ROLLBACK") {
        Statement::XaRollback(xid(sql)?)
    } else {
        return None;
    })
}

fn create(mut sql: Parser) -> Option<Class> {
    let replaces = sql.eat("OR REPLACE");
    if sql.eat("TABLE") {
        return create_table(sql);
    }
    if sql.eat("DATABASE|SCHEMA") {
        sql.eat("IF NOT EXISTS");
        // Replacing a database drops its tables, which matters more than the empty one that is left.
        let effect = if replaces { Effect::DropDatabase } else { Effect::CreateDatabase };
        return Some(Class::Ddl(effect(sql.stored_name()?)));
    }
    if sql.eat("SEQUENCE") {
        sql.eat("IF NOT EXISTS");
        return Some(Class::unsupported(sql.table()?, SEQUENCE));
    }
    index_or_other_object(sql)
}

fn create_table(mut sql: Parser) -> Option<Class> {
    let (start, if_not_exists, table) = (sql.clone(), sql.eat("IF NOT EXISTS"), sql.table()?);
    // In row format a server logs a plain definition and then the rows, never the query.
    let mut values = sql.clone();
    if sql.contains("SELECT|TABLE") || (values.skip_past("VALUES") && !values.sees("LESS|IN")) {
        return write(start).map(Class::Other);
    }
    if sql.contains("WITH SYSTEM VERSIONING") {
        return Some(Class::unsupported(table, VERSIONED));
    }
    let mut options = sql.clone();
    while options.skip_term().is_some() {
        if options.eat("SEQUENCE") && (options.eat_symbol(b'='), options.eat("1")).1 {
            return Some(Class::unsupported(table, SEQUENCE));
        }
    }
    sql.eat_symbol(b'(');
    let like = if sql.eat("LIKE") { Some(sql.table()?) } else { None };
    Some(Class::Ddl(Effect::CreateTable { table, like, if_not_exists }))
}

fn alter(mut sql: Parser) -> Option<Class> {
    let mut drops_duplicates = false;
    while sql.sees("ONLINE|IGNORE") {
        drops_duplicates |= sql.tokens.next()?.is("IGNORE");
    }
    if sql.eat("TABLE") {
        // Which of two duplicates stays depends on the order in which a server keeps them.
        return alter_table(sql, if drops_duplicates { Rows::Unrepeatable } else { Rows::Kept });
    }
    if sql.eat("DATABASE|SCHEMA") {
        let is_unnamed = sql.sees("DEFAULT|CHARACTER|CHAR|CHARSET|COLLATE|READ|ENCRYPTION|COMMENT");
        let name = if is_unnamed { sql.database?.to_owned() } else { sql.stored_name()? };
        return Some(Class::Ddl(Effect::AlterDatabase(name)));
    }
    if sql.eat("SEQUENCE") {
        sql.eat("IF EXISTS");
        return Some(Class::unsupported(sql.table()?, SEQUENCE));
    }
    index_or_other_object(sql)
}

fn drop(mut sql: Parser) -> Option<Class> {
    if sql.eat("TABLE|TABLES") {
        sql.eat("IF EXISTS");
        return Some(Class::Ddl(Effect::Drop(sql.list(Parser::table)?)));
    }
    if sql.eat("DATABASE|SCHEMA") {
        sql.eat("IF EXISTS");
        return Some(Class::Ddl(Effect::DropDatabase(sql.stored_name()?)));
    }
    if sql.eat("SEQUENCE") {
        return Some(Class::Other(Statement::Harmless));
    }
    index_or_other_object(sql)
}

fn index_or_other_object(mut sql: Parser) -> Option<Class> {
    if sql.sees(OTHER_OBJECTS) || sql.sees("SPATIAL REFERENCE") {
        return Some(Class::Other(Statement::Harmless));
    }
    sql.eat("UNIQUE|FULLTEXT|SPATIAL|VECTOR");
    let table = (sql.eat("INDEX") && sql.skip_past("ON")).then(|| sql.table())??;
    Some(Class::Ddl(Effect::Alter { table, rows: Rows::Kept, rename_to: None, others: Vec::new(), permutes: false }))
}

fn rename_pair(sql: &mut Parser) -> Option<(TableName, TableName)> {
    let from = sql.table()?;
    sql.skip_wait();
    Some((from, sql.eat("TO").then(|| sql.table())??))
}

/// Takes every name for a table's, since only a full parser could tell which are.
fn write(mut sql: Parser) -> Option<Statement> {
    let mut names = BTreeSet::new();
    while let Some(token) = sql.peek() {
        let is_name = match token {
            Token::Word(word) => !word.iter().all(u8::is_ascii_digit),
            Token::Quoted(quote, _) => quote == b'`' || (quote == b'"' && sql.tokens.dialect.ansi_quotes),
            Token::Symbol(_) => false,
        };
        if is_name {
            // A name that cannot be read might be any table's.
            sql.clone().name()?;
            names.extend(sql.table());
        } else {
            sql.tokens.next();
        }
    }
    Some(Statement::Write { names: names.into_iter().collect() })
}

/// Servers log every form as `X'6162',X'',1`.
fn xid(mut sql: Parser) -> Option<Xid> {
    let mut part = || {
        let Token::Quoted(_, digits) = sql.eat("X").then(|| sql.tokens.next())?? else { return None };
        let byte = |pair| u8::from_str_radix(str::from_utf8(pair).ok()?, 16).ok();
        digits.chunks(2).map(byte).collect::<Option<Vec<_>>>().filter(|_| sql.eat_symbol(b','))
    };
    let (gtrid, bqual) = (part()?, part()?);
    // Binary events keep the low four bytes of the format.
    Some(Xid { format: sql.name()?.parse::<u64>().ok()? as u32, gtrid, bqual })
}
