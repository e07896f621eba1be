//! CSV and TSV files as people save them.

use hotloop::Result;
use hotloop::data::{self, Reader, Split};
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};

use super::{Folder, batch, samples};
use crate::support::warnings::with_warnings;
use crate::support::{Outcome, assert_fails};

fn load(text: impl AsRef<[u8]>) -> Result<Split> {
    data::load(Folder::new().write("t.csv", text))
}

#[test]
fn a_table_reads_the_same_however_it_was_saved() -> Outcome {
    let expected = [(vec![-2.0, 1234.5], "red fox"), (vec![1.25, 1.0], "dog"), (vec![3.0, 0.0], "dog")];
    let expected = expected.map(|(inputs, class)| (inputs, class.to_owned()));
    for text in [
        "a,b,label\n-2,1234.5,red fox\n1.25,1,dog\n3,0,dog",
        "Survey of 2024,,\n,,\nRows:,3\n# by label\nSizes,,\nA ,B , LABEL\n-2,1234.5,red fox\n\n , ,\n1.25,1,dog\n3,0,dog\n,,\n",
        "sep=;\r\na;b;Label;\r\n\u{2212}2;1.234,5;red fox;\r\n1,250;1;dog;\r\n3;0;dog;\r\n\u{1A}",
        "label\ta\tb\nred fox\t-2\t1\u{A0}234,5\ndog\t1,25\tTRUE\ndog\t3\tfalse\n",
        "a, b, label\n-2e0,\"1,234.5\", \"red fox\"\n+1.25, 1., dog\n 3 , .0, dog \n",
        "a;b;label\n-2.000;1'234.5;red fox\n1.250;1;dog\n3;0;dog\n",
        "```csv\na,b,label\n-2,1234.5,red fox\n# checked, twice\na,b,label\n1.25,1,dog\n3,0,dog\n```\n",
        ",a,b,label,notes,\n0,-2,1234.5,red fox,\"on two,\nlines\"\n1,1.25,1,dog\n2,3,0,dog,img_7.png,\n",
        "Id,a,,b,label\n7,-2,,1234.5,red fox\n8,1.25,,1,dog\n9,3,,0,Dog.\n",
    ] {
        assert_eq!(samples(&load(text)?)?, expected, "{text}");
    }
    Ok(())
}

#[test]
fn a_table_may_begin_as_another_format_does() -> Outcome {
    for heading in ["BMI", "MZ", "BC", "GIFT", "ID3", "MAC address", "SQLite", "share in %PDF"] {
        assert_eq!(load(format!("{heading},label\n1,x\n2,x\n"))?.classes, ["x"]);
    }
    Ok(())
}

#[test]
fn a_code_page_is_guessed_and_named_in_a_warning() -> Outcome {
    use encoding_rs::{GBK, WINDOWS_1251, WINDOWS_1252};
    let western = ["naïve", "£", "maçã", "œuf"].map(|class| (class, WINDOWS_1252));
    for (class, encoding) in
        western.into_iter().chain([("кошка и собака", WINDOWS_1251), ("小猫和小狗", GBK)])
    {
        let text = format!("a,label\n1,{class}\n2,{class}\n");
        let (split, warnings) = with_warnings(|| load(encoding.encode(&text).0))?;
        assert_eq!(split.classes, [class]);
        assert!(
            warnings.contains("t.csv, line 2, column ") && warnings.contains(encoding.name()),
            "{warnings}"
        );
    }
    Ok(())
}

#[test]
fn what_is_wrong_or_ambiguous_is_named_with_its_line_and_column() {
    for (text, message) in [
        (
            "a,label\r\n\r\n1,x\r\n\r\n2,\r\n",
            r#"line 5, column "label": expected a class, found an empty cell"#,
        ),
        ("Title\ra,label\r1,x\rn/a,y\r", r#"line 4, column "a": expected a number, found "n/a""#),
        ("a,b,label\nNaN,1,x\n2,1,y\n", r#"line 2, column "a": expected a number, found "NaN""#),
        ("a,b,label\n1,,x\n2,1,y\n", r#"line 2, column "b": expected a number, found an empty cell"#),
        ("a,b,label\n1,5 kg,x\n2,6 kg,y\n", r#"line 2, column "b": expected a number, found "5 kg""#),
        ("a,label\ncm,\n1,x\n", r#"line 2, column "label": expected a class"#),
        ("a,n,label\n1,\"b\nc\",x\n1e39,d,y\n", r#"line 4, column "a": "1e39" is too large"#),
        ("a;label\n7;x\n1,234;y\n", r#"line 3, column "a": "1,234" can be 1.234 or 1234"#),
        ("a;label\n1.234;x\n5;y\n", r#"line 2, column "a": "1.234" can be 1.234 or 1234"#),
        (
            "a;label\n1,5;x\n2.5;y\n",
            r#"line 3, column "a": "2.5" has a decimal point, but line 2 has a decimal comma"#,
        ),
        (
            "a,label\n1,x\n2,5,y\n",
            "line 3, column 3: expected 2 cells as in line 1, found 3; a cell that holds a comma",
        ),
        ("label,a,b\nx,1,2\ny,3", r#"line 3, column "b": expected 3 cells as in line 1, found 2"#),
        ("a,label\n1,\"x\n2,y\n", r#"line 2, column "label": expected a class, found "x\n2,y"; is a quote"#),
        ("a,label,n\n1,x,\"b\n2,y,c\n3,y,d\n", r#"line 2, column "n": the cell holds whole rows"#),
        ("a,label\n1,0\n2,0.5\n", r#"line 3, column "label": expected a class (a whole number"#),
        ("a,label\n1,0\n2,1\n3,O\n", r#"line 4, column "label": "O" is the class of one sample alone"#),
        ("a,label\n1,0\n2,-1\n", r#"line 3, column "label": "-1" is a negative label"#),
        ("a,label\n1,x\n2,N/A\n", r#"line 3, column "label": "N/A" stands for a missing class"#),
        ("label,a\nx,1\ny,2\nTotal,3\n", r#"line 4, column "label": "Total" looks like a row of sums"#),
        (
            "Title\n\na,kind\n1,x\n",
            r#"line 3: no column is headed "label"; name one of "a", "kind" with --label"#,
        ),
        ("label,a,Label\n1,2,3\n", r#"line 1: columns 1 and 3 are both headed "label""#),
        ("# #\n1 2\n3 4\n", r#"line 1: no column is headed "label""#),
        ("a,label\n", "line 1: there are no rows below the header"),
        ("a,label\nx,y\nx,z\n", "line 1: no column beside the labels holds numbers"),
    ] {
        assert_fails(load(text), &[&format!("t.csv, {message}")]);
    }
    assert_fails(load("a,label\n1,x\n"), &["one sample is too few"]);
    assert_fails(
        load(b"\xFF\xFEa\0\n\0b\0c"),
        &["t.csv, line 2, column 2: the UTF-16 text is damaged or cut"],
    );
    let all_different = String::from_iter((0..65_537).map(|label| format!("1,{label}\n")));
    assert_fails(
        load(format!("a,label\n{all_different}")),
        &["line 65538", "more than 65536 different labels"],
    );
}

#[test]
fn classes_are_numbered_by_their_names_alone() -> Outcome {
    for (labels, classes) in [
        (&["3", "1.0", "1"][..], &["0", "1", "2", "3"][..]),
        (&["1", "-1"], &["-1", "1"]),
        (&["900000", "70000", "5"], &["5", "70000", "900000"]),
        (&["Zebra", "ant", "ZEBRA", "zebra", "zebra", "Bee"], &["ant", "Bee", "zebra"]),
        (&["caf\u{E9}", "cafe\u{301}", "cafe"], &["cafe", "caf\u{E9}"]),
        (&["a", "A", "b"], &["A", "a", "b"]),
        (&["K", "10", "9", "K", "9"], &["9", "10", "K"]),
        (&["none", "mild"], &["mild", "none"]),
    ] {
        let rows = String::from_iter(labels.iter().map(|label| format!("1,{label}\n")));
        assert_eq!(load(format!("a,label\n{rows}"))?.classes, classes);
    }
    Ok(())
}

#[test]
fn a_class_that_may_be_a_slip_brings_a_warning() -> Outcome {
    let warnings = |labels: &str| {
        let rows = String::from_iter(labels.split(' ').map(|label| format!("1,{label}\n")));
        with_warnings(|| load(format!("a,label\n{rows}"))).map(|(_, warnings)| warnings)
    };
    assert_eq!(warnings("cat dog cat dog")? + &warnings("0 0 1")?, "");
    for (labels, last) in [
        (
            "cat cat cta",
            r#"line 4, column "label": the class "cta" has this one sample alone; is it a slip?"#,
        ),
        ("Cat cat cat", r#"line 2, column "label": the class "Cat" is taken for "cat""#),
        ("a a A A", r#"line 4, column "label": the class "A" is kept apart from "a", as it is one letter"#),
        ("aa bb cc dd ee ff gg", "there are 2 more such warnings about classes"),
    ] {
        let found = warnings(labels)?;
        assert!(found.trim_end().ends_with(last), "{found}");
    }
    Ok(())
}

#[test]
fn inputs_keep_the_order_of_the_file_and_their_headings_tell_it() -> Outcome {
    let split = load("label,Width,note,Height\nx,1,a,2\nx,1,b,2\n")?;
    assert_eq!(
        (batch(&split.train)?.0, split.columns),
        (vec![1.0, 2.0], vec!["Width".into(), "Height".into()])
    );
    Ok(())
}

#[test]
fn the_label_column_is_given_by_its_heading_or_its_number() -> Outcome {
    let files = Folder::new();
    for (text, label) in [
        ("a,Größe,b,c\n1,2,3,4\n5,6,7,8\n", "GRÖßE"),
        ("Title\na,kind,b,c\n1,2,3,4\n5,6,7,8\n", "2"),
        ("Rows,2\n1,2,3,4\n5,6,7,8\n", "2"),
        ("0,1,2,3\n1,2,3,4\n5,6,7,8\n", "1"),
        ("size,2021,2022,2023\n1,2,3,4\n5,6,7,8\n", "2021"),
        ("Sales\n2020,2021,2022,2023\n1,2,3,4\n5,6,7,8\n", "2021"),
    ] {
        let split = Reader::new().label(label).load(files.write("t.csv", text))?;
        assert_eq!(
            samples(&split)?,
            [(vec![1.0, 3.0, 4.0], "2".into()), (vec![5.0, 7.0, 8.0], "6".into())],
            "{text}"
        );
    }
    for text in ["0,1,2\n1,2,3\n5,6,7\n", "0,1\n0.5,1\n1.5,0\n"] {
        assert_fails(
            Reader::new().label("2").load(files.write("t.csv", text)),
            &["line 1", "a sample, or pandas' header"],
        );
    }
    assert_fails(
        Reader::new().label("7").load(files.write("t.csv", "5,3,7\n1,2,3\n")),
        &["there is no column 7"],
    );
    let plain = Reader::new().label("2").load(files.write("t.csv", "0,1\n5,0\n"))?;
    assert_eq!(samples(&plain)?, [(vec![0.0], "1".into()), (vec![5.0], "0".into())]);
    let gap = files.write("t.csv", "a,kind\nn/a,x\n1,y\n2,x\n");
    assert_fails(Reader::new().label("2").load(gap), &[r#"line 2, column "a": expected a number"#]);
    Ok(())
}

#[test]
fn a_folders_two_tables_share_their_classes() -> Outcome {
    let files = Folder::new();
    files.write("pets_train.csv", "a,b,label\n1,2,dog\n3,4,cat\n");
    files.write("sample_submission.csv", "id,label\n");
    files.write("Pets-Test.TSV", "Label\tA\tB\nemu\t5\t6.5\ndog\t7\t8\n");
    let split = data::load(&files.0)?;
    assert_eq!(batch(&split.train)?, (vec![1.0, 2.0, 3.0, 4.0], vec![1, 0]));
    assert_eq!(batch(&split.test)?, (vec![5.0, 6.5, 7.0, 8.0], vec![2, 1]));
    files.write("Pets-Test.TSV", "label\tb\ta\nemu\t5\t6\n");
    assert_fails(data::load(&files.0), &[r#"Test.TSV: it has the column "b" where pets_train.csv has "a""#]);
    Ok(())
}

#[test]
fn a_row_past_a_limit_is_an_error_before_it_takes_much_memory() {
    let many = |text: &str| text.repeat(1 << 22);
    let mut cases = Vec::from([",", ";", "\t", "|", " "].map(|separator| {
        let row = |cells: [&str; 2]| cells.join(separator) + "\n";
        let text = row(["a", "label"]) + &row(["1", "0"]).repeat(200) + "1" + &many(separator);
        (text, "line 202: the row passes the limit of 1048576 columns")
    }));
    cases.extend([
        (many(","), "line 1: the row passes the limit of 1048576 columns"),
        (format!("a;label\n{}", many("1;")), "line 2: the row passes the limit of 1048576 columns"),
        (many("a"), "line 1: a cell passes the limit of 1 MiB"),
        (
            format!("a,label\n1,\"x\n{}", many("x\n")),
            "line 2: a cell passes the limit of 1 MiB; is a quote not closed?",
        ),
        (format!("a,label\n1,{}", "x".repeat(1001)), "expected a class of up to 1000 bytes"),
    ]);
    for (text, problem) in cases {
        let (result, largest) = super::damage::largest_allocation(|| load(&text));
        assert_fails(result, &["t.csv, ", problem]);
        assert!(largest < 9 << 20, "{problem}: {largest}");
    }
}

#[test]
fn a_row_of_over_a_mebibyte_is_read() -> Outcome {
    let row =
        format!("{}1\n", "0.00000000000000000000000000000000000000000000000000000000000001,".repeat(20_000));
    let split = Reader::new().label("20001").load(Folder::new().write("t.csv", row.repeat(2)))?;
    assert_eq!(split.train.sample_shape(), [20_000]);
    Ok(())
}

proptest! {
    #![proptest_config(Config { cases: 128, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() })]

    #[test]
    fn any_numbers_come_back_in_any_dialect(
        rows in prop::collection::vec((prop::array::uniform2(-1e6f32..1e6), 0..4usize), 2..6),
        separator in prop::sample::select(vec![",", ";", "\t", "|"]),
        line_end in prop::sample::select(vec!["\n", "\r\n", "\r"]),
        (decimal, decimals) in (prop::sample::select(vec![".", ","]), prop::sample::select(vec![0, 1, 2, 4])),
    ) {
        let (mut text, mut expected) = (["a", "b", "label"].join(separator), Vec::new());
        for (inputs, label) in rows {
            let cells = inputs.map(|input| format!("{input:.decimals$}"));
            expected.push((cells.iter().map(|cell| cell.parse().unwrap()).collect::<Vec<f32>>(), label.to_string()));
            let quote = if separator == decimal { "\"" } else { "" };
            let [a, b] = cells.map(|cell| format!("{quote}{}{quote}", cell.replace('.', decimal)));
            text += &format!("{line_end}{a}{separator}{b}{separator}{label}");
        }
        expected.sort_by(|a, b| a.partial_cmp(b).unwrap());
        prop_assert_eq!(samples(&load(&text)?)?, expected, "{}", text);
    }
}
