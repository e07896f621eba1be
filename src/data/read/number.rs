//! Numbers as spreadsheets write them, with a point or a comma before the decimals and marks between thousands.

/// The character before the decimals. The other of the two may stand between thousands.
#[derive(Clone, Copy, PartialEq, Eq, derive_more::Display)]
#[display(rename_all = "lowercase")]
pub enum Mark {
    Point,
    Comma,
}

/// What a cell may mean.
#[derive(Clone, Copy)]
pub enum Reading {
    /// The same with either mark, as `12`.
    Plain(f64),
    /// A number with one mark alone, as `1,5`.
    Only(Mark, f64),
    /// Two numbers, as `1.234`.
    Either { point: f64, comma: f64 },
}

impl Mark {
    fn parse(self, cell: &str) -> Option<f64> {
        let (decimal, other) = if self == Mark::Point { ('.', ',') } else { (',', '.') };
        let (sign, rest) = match cell.strip_prefix(['-', '\u{2212}']) {
            Some(rest) => (-1.0, rest),
            None => (1.0, cell.strip_prefix('+').unwrap_or(cell)),
        };
        // This keeps out "nan", "inf" and a second sign, which `parse` would take.
        if !rest.starts_with(|first: char| first.is_ascii_digit() || first == decimal) {
            return None;
        }
        let (whole, tail) = rest.split_at(rest.find([decimal, 'e', 'E']).unwrap_or(rest.len()));
        let is_digits = |text: &str| text.bytes().all(|byte| byte.is_ascii_digit());
        if tail.contains(other) || tail == "," {
            return None;
        } else if is_digits(whole) && !tail.starts_with(',') {
            return rest.parse().ok().map(|size: f64| sign * size);
        }
        let groups = whole.split([other, ' ', '\u{A0}', '\u{202F}', '\u{2009}', '\'', '\u{2019}']);
        let fits = |(index, group): (usize, &str)| {
            is_digits(group) && if index == 0 { (1..=3).contains(&group.len()) } else { group.len() == 3 }
        };
        if !is_digits(whole) && (whole.starts_with('0') || !groups.clone().enumerate().all(fits)) {
            return None;
        }
        (String::from_iter(groups) + &tail.replace(',', ".")).parse().ok().map(|size: f64| sign * size)
    }
}

impl Reading {
    /// None if the cell, which is trimmed, is no number.
    #[inline]
    pub fn of(cell: &str) -> Option<Reading> {
        if (1..=9).contains(&cell.len()) && cell.bytes().all(|byte| byte.is_ascii_digit()) {
            let number = cell.bytes().fold(0, |number, digit| number * 10 + u32::from(digit - b'0'));
            return Some(Reading::Plain(number.into()));
        }
        match (Mark::Point.parse(cell), Mark::Comma.parse(cell)) {
            (Some(point), Some(comma)) if point == comma => Some(Reading::Plain(point)),
            (Some(point), Some(comma)) => Some(Reading::Either { point, comma }),
            (Some(point), None) => Some(Reading::Only(Mark::Point, point)),
            (None, comma) => comma.map(|comma| Reading::Only(Mark::Comma, comma)),
        }
    }
}

/// What stands before and after the number, if the cell is one with a currency sign or a unit.
pub fn unit(cell: &str) -> Option<[&str; 2]> {
    let is_sign = |letter: char| !letter.is_alphanumeric();
    let after = cell.trim_end_matches(|letter: char| !letter.is_ascii_digit()).len();
    let number = cell[..after].trim_start_matches(is_sign);
    let before = cell[..after - number.len()].trim_matches(['-', '+', '.', ' ']);
    Reading::of(number).map(|_| [before, cell[after..].trim_start()])
}
