//! What an `ALTER TABLE` does to rows: the strongest effect of any of its clauses.

use rowbus_model::ddl::Rows;
use rowbus_model::schema::same_column_name;
use rowbus_model::{Effect, TableName};

use super::classify::Class;
use super::lexer::Token;
use super::parser::Parser;
use super::{SEQUENCE, VERSIONED};

const INDEXES_AND_CONSTRAINTS: &str = "INDEX|KEY|UNIQUE|FULLTEXT|SPATIAL|FOREIGN|CHECK|CONSTRAINT";

/// Table options, and the other clauses that leave rows alone.
const KEEPING: &str = "ALTER|ALGORITHM|LOCK|FORCE|ORDER|ENABLE|DISABLE|WITH|WITHOUT|COMMENT|AUTO_INCREMENT|ENGINE|\
                       DEFAULT|CHARACTER|CHARSET|COLLATE|ROW_FORMAT|KEY_BLOCK_SIZE|COMPRESSION|ENCRYPTION|TABLESPACE|\
                       STATS_PERSISTENT|STATS_AUTO_RECALC|STATS_SAMPLE_PAGES|PARTITION|REMOVE|COALESCE|ANALYZE|CHECK|\
                       OPTIMIZE|REBUILD";

/// The words of a default that is the same on every server. The clock is, since it travels with the statement.
const REPEATABLE: &str = "NULL|TRUE|FALSE|X|B|N|DATE|TIME|TIMESTAMP|CURRENT_TIMESTAMP|NOW|LOCALTIME|LOCALTIMESTAMP|\
                          JSON_ARRAY|JSON_OBJECT";

#[derive(Default)]
struct Alter {
    rename_to: Option<TableName>,
    others: Vec<TableName>,
    exchanges: bool,
    adds_column: bool,
    drops_column: bool,
    renamed_columns: usize,
}

/// After `ALTER TABLE`. The outcome is at least `rows`.
pub(super) fn alter_table(mut sql: Parser, mut rows: Rows) -> Option<Class> {
    sql.eat("IF EXISTS");
    let table = sql.table()?;
    sql.skip_wait();
    if sql.contains("ADD|WITH SYSTEM VERSIONING") {
        return Some(Class::unsupported(table, VERSIONED));
    }
    let mut alter = Alter::default();
    while sql.peek().is_some() {
        let clause = sql.clause();
        if clause.sees("SEQUENCE") {
            return Some(Class::unsupported(table, SEQUENCE));
        }
        rows = rows.max(alter.clause(clause)?);
        sql.tokens.next();
    }
    let Alter { rename_to, others, exchanges, adds_column, drops_column, renamed_columns } = alter;
    let permutes = exchanges || renamed_columns > 1 || (adds_column && (drops_column || renamed_columns > 0));
    let rename_to = rename_to.filter(|name| *name != table);
    Some(Class::Ddl(Effect::Alter { table, rows, rename_to, others, permutes }))
}

impl Alter {
    fn clause(&mut self, mut sql: Parser) -> Option<Rows> {
        Some(if sql.eat("ADD") {
            self.add(sql)
        } else if sql.eat("DROP") {
            self.drop(sql)
        } else if sql.eat("MODIFY") {
            column(sql)
        } else if sql.eat("CHANGE") {
            sql.eat("COLUMN");
            sql.eat("IF EXISTS");
            self.renamed_columns +=
                usize::from(!sql.name().zip(sql.name()).is_some_and(|(a, b)| same_column_name(&a, &b)));
            column(sql)
        } else if sql.eat("RENAME COLUMN") {
            self.renamed_columns += 1;
            Rows::Rewritten
        } else if sql.eat("RENAME INDEX|KEY") {
            Rows::Kept
        } else if sql.eat("RENAME") {
            _ = sql.eat("TO|AS") || sql.eat_symbol(b'=');
            self.rename_to = Some(sql.table()?);
            Rows::Kept
        } else if sql.sees("EXCHANGE PARTITION") || sql.sees("CONVERT PARTITION|TABLE") {
            self.exchanges |= sql.sees("EXCHANGE");
            self.others.push(sql.skip_past("TABLE").then(|| sql.table())??);
            Rows::Rewritten
        } else if sql.sees("DISCARD|IMPORT|REPAIR") {
            Rows::Unrepeatable
        } else if sql.sees(KEEPING) && !leaves_innodb(sql) {
            Rows::Kept
        } else {
            Rows::Rewritten
        })
    }

    fn add(&mut self, sql: Parser) -> Rows {
        if sql.sees(INDEXES_AND_CONSTRAINTS) || sql.sees("PRIMARY|PARTITION") {
            // A primary key makes its columns NOT NULL.
            return if sql.contains("PRIMARY") { Rows::Rewritten } else { Rows::Kept };
        }
        self.adds_column = true;
        column(sql)
    }

    fn drop(&mut self, sql: Parser) -> Rows {
        if sql.sees(INDEXES_AND_CONSTRAINTS) {
            return Rows::Kept;
        }
        self.drops_column |= !sql.sees("PRIMARY|PARTITION");
        if sql.sees("SYSTEM VERSIONING") { Rows::Unrepeatable } else { Rows::Rewritten }
    }
}

/// Another engine may keep no rows, or round them its own way.
fn leaves_innodb(mut sql: Parser) -> bool {
    sql.skip_past("ENGINE") && {
        sql.eat_symbol(b'=');
        !sql.sees("InnoDB")
    }
}

/// For the definitions of one or more columns.
fn column(mut sql: Parser) -> Rows {
    if sql.contains("AUTO_INCREMENT|SERIAL") {
        return Rows::Unrepeatable;
    }
    while sql.skip_past("DEFAULT") {
        let start = sql.tokens.clone();
        sql.skip_term();
        if sql.peek() == Some(Token::Symbol(b'(')) {
            sql.skip_term();
        }
        if !start.until(sql.tokens.offset()).all(is_repeatable) {
            return Rows::Unrepeatable;
        }
    }
    Rows::Rewritten
}

fn is_repeatable(token: Token) -> bool {
    match token {
        // A number, or the character set of a string.
        Token::Word([b'0'..=b'9' | b'_', ..]) | Token::Quoted(..) => true,
        Token::Word(_) => token.is(REPEATABLE),
        Token::Symbol(symbol) => symbol != b'@',
    }
}
