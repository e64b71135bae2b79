//! The units of a source file, as ranges of lines, from its tree-sitter grammar.
//!
//! A parse is limited in steps and not in seconds, so every replica gives up on the same files.

use std::ops::{ControlFlow, Range};

use tree_sitter::{Language, Node, ParseOptions, ParseState, Parser, Tree};

/// The parser reports once in a hundred steps. A megabyte of ordinary code takes about 8,000 reports.
const MAX_REPORTS: usize = 20_000;
/// A step costs far more while the parser is recovering from an error.
const ERROR_WEIGHT: usize = 100;
/// Deeper than this is an expression, which holds no definition worth showing.
const MAX_DEPTH: usize = 40;

/// The grammars' names for these nodes do not clash, so one list serves them all.
#[rustfmt::skip]
const IMPORTS: &[&str] = &[
    "extern_crate_declaration", "future_import_statement", "import_declaration",
    "import_from_statement", "import_statement", "package_clause", "package_declaration",
    "use_declaration",
];
#[rustfmt::skip]
const FUNCTIONS: &[&str] = &[
    "abstract_method_signature", "constructor_declaration", "function_declaration",
    "function_definition", "function_item", "function_signature", "function_signature_item",
    "generator_function_declaration", "macro_definition", "method_declaration",
    "method_definition", "method_signature",
];
#[rustfmt::skip]
const TYPES: &[&str] = &[
    "abstract_class_declaration", "annotation_type_declaration", "class_declaration",
    "class_definition", "enum_declaration", "enum_item", "impl_item", "interface_declaration",
    "internal_module", "mod_item", "record_declaration", "struct_item", "trait_item", "type_alias",
    "type_alias_declaration", "type_item", "type_spec", "union_item",
];
/// JavaScript also defines by giving one of the values a name.
#[rustfmt::skip]
const BINDINGS: &[&str] = &[
    "assignment_expression", "field_definition", "pair", "public_field_definition",
    "variable_declarator",
];
const VALUES: &[&str] = &["arrow_function", "class", "function_expression", "generator_function"];

#[derive(Default)]
pub struct Units {
    pub imports: Vec<Range<usize>>,
    pub definitions: Vec<Definition>,
    /// The first line of all else at the top level but comments, such as a constant.
    pub headings: Vec<Range<usize>>,
    /// Whatever stands at the top level or right inside a definition, comments included.
    pub statements: Vec<Range<usize>>,
}

pub struct Definition {
    /// The signature, which starts on the line of the definition's name.
    pub signature: Range<usize>,
    pub whole: Range<usize>,
    /// How many definitions it is in.
    pub depth: usize,
    /// One of those is a function.
    pub is_local: bool,
}

pub fn language(path: &str) -> Option<Language> {
    let grammar = match path.rsplit_once('.')?.1.to_ascii_lowercase().as_str() {
        "rs" => tree_sitter_rust::LANGUAGE,
        "py" | "pyi" => tree_sitter_python::LANGUAGE,
        "js" | "jsx" | "mjs" | "cjs" => tree_sitter_javascript::LANGUAGE,
        "ts" | "mts" | "cts" => tree_sitter_typescript::LANGUAGE_TYPESCRIPT,
        "tsx" => tree_sitter_typescript::LANGUAGE_TSX,
        "go" => tree_sitter_go::LANGUAGE,
        "java" => tree_sitter_java::LANGUAGE,
        _ => return None,
    };
    Some(grammar.into())
}

/// `None` if the parse passes its limit, or `source` is not this language's code. A command that
/// names a source file often prints something else.
pub fn units(language: &Language, source: &str) -> Option<Units> {
    let tree = parse(language, source)?;
    let mut units = Units::default();
    units.add_children(tree.root_node(), Within { is_body: true, ..Within::default() });
    let outermost = units.definitions.iter().filter(|definition| definition.depth == 0);
    let defined_lines: usize = outermost.map(|definition| definition.whole.len()).sum();
    let is_code = !tree.root_node().has_error() || 3 * defined_lines >= source.lines().count();
    is_code.then_some(units)
}

fn parse(language: &Language, source: &str) -> Option<Tree> {
    let mut parser = Parser::new();
    parser.set_language(language).ok()?;
    let mut spent = 0;
    let mut report = |state: &ParseState| {
        spent += if state.has_error() { ERROR_WEIGHT } else { 1 };
        if spent > MAX_REPORTS { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
    };
    let mut read = |offset, _| source.as_bytes().get(offset..).unwrap_or_default();
    parser.parse_with_options(
        &mut read,
        None,
        Some(ParseOptions::new().progress_callback(&mut report)),
    )
}

#[derive(Clone, Copy, Default)]
struct Within {
    nodes: usize,
    definitions: usize,
    is_local: bool,
    is_definition: bool,
    is_body: bool,
}

impl Units {
    fn add_children(&mut self, parent: Node, within: Within) {
        let body = parent.child_by_field_name("body").filter(|_| within.is_definition);
        for node in parent.named_children(&mut parent.walk()) {
            self.statements.extend(within.is_body.then(|| lines(node)));
            let mut inner = Within {
                nodes: within.nodes + 1,
                is_definition: false,
                is_body: body == Some(node),
                ..within
            };
            if IMPORTS.contains(&node.kind()) && within.definitions == 0 {
                self.imports.push(lines(node));
            } else if let Some(defined) = defined(node) {
                let (depth, is_local) = (within.definitions, within.is_local);
                let signature = signature(node, defined);
                self.definitions.push(Definition {
                    signature,
                    whole: lines(node),
                    depth,
                    is_local,
                });
                inner.definitions += 1;
                inner.is_definition = true;
                inner.is_local |= !TYPES.contains(&node.kind()) && defined.kind() != "class";
            } else if within.nodes == 0 && !node.is_extra() {
                self.headings.push(lines(node).start..lines(node).start + 1);
            }
            if inner.nodes < MAX_DEPTH && node.named_child_count() > 0 {
                self.add_children(node, inner);
            }
        }
    }
}

/// The function or type that `node` defines.
fn defined(node: Node) -> Option<Node> {
    let kind = node.kind();
    if BINDINGS.contains(&kind) {
        let value = node.child_by_field_name("value").or_else(|| node.child_by_field_name("right"));
        return value.filter(|value| VALUES.contains(&value.kind()));
    }
    (FUNCTIONS.contains(&kind) || TYPES.contains(&kind)).then_some(node)
}

fn signature(node: Node, defined: Node) -> Range<usize> {
    let first = node.child_by_field_name("name").unwrap_or(node).start_position().row;
    let Some(body) = defined.child_by_field_name("body") else {
        let is_whole = FUNCTIONS.contains(&node.kind()) && node.kind() != "macro_definition";
        return first..if is_whole { lines(node).end } else { first + 1 };
    };
    let mut cursor = defined.walk();
    let before = defined.children(&mut cursor).take_while(|child| *child != body);
    let last = before
        .filter(|child| !child.is_extra())
        .last()
        .map_or(first, |child| child.end_position().row);
    first..last.max(first) + 1
}

/// A comment ends at the start of the next line, which is not its own.
fn lines(node: Node) -> Range<usize> {
    let (start, end) = (node.start_position(), node.end_position());
    start.row..(end.row + usize::from(end.column > 0)).max(start.row + 1)
}
