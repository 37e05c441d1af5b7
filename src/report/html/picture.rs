//! Places the hot part of the call graph, so that the page need only draw it.

use layout::core::base::Orientation;
use layout::core::format::{ClipHandle, RenderBackend};
use layout::core::geometry::{Point, Position};
use layout::core::style::StyleAttr;
use layout::std_shapes::shapes::{Arrow, Element, ShapeKind};
use layout::topo::layout::VisualGraph;
use rustc_hash::FxHashMap;
use serde_json::{Value, json};

use crate::model::Profile;
use crate::report::hot_graph::HotGraph;
use crate::report::shorten;

const LONGEST_LABEL: usize = 26;
const CHARACTER: f64 = 7.3;
const LOOSE_ROW_WIDTH: f64 = 1300.0;
const HEIGHT: f64 = 40.0;
const GAP: Point = Point { x: 18.0, y: 34.0 };

/// The `Picture` that `core.js` describes.
pub fn of(profile: &Profile, hot: &HotGraph) -> Value {
    let labels: Vec<_> = hot.nodes.iter().map(|function| label(&function.label())).collect();
    let sizes = labels
        .iter()
        .map(|label| Point::new(20.0 + CHARACTER * label.chars().count().max(17) as f64, HEIGHT));
    let sizes: Vec<_> = sizes.collect();
    let mut graph = VisualGraph::new(Orientation::TopToBottom);
    let mut handles = FxHashMap::default();
    let links = || hot.edges.iter().enumerate().filter(|(_, edge)| edge.caller != edge.callee);
    for (function, &size) in hot.nodes.iter().zip(&sizes) {
        if links().any(|(_, edge)| [edge.caller, edge.callee].contains(&function.id)) {
            let mut element = Element::create(
                ShapeKind::new_box(""),
                StyleAttr::simple(),
                Orientation::LeftToRight,
                size,
            );
            element.pos = Position::new(Point::zero(), size, Point::zero(), GAP);
            handles.insert(function.id, graph.add_node(element));
        }
    }
    for (index, edge) in links() {
        let arrow = Arrow { properties: Some(index.to_string()), ..Arrow::default() };
        graph.add_edge(arrow, handles[&edge.caller], handles[&edge.callee]);
    }
    let mut curves = Curves::default();
    if !handles.is_empty() {
        graph.do_it(false, false, false, &mut curves);
    }

    // Functions without a drawn call would make the top row endless, so they get rows below.
    let corners = || handles.values().map(|&handle| graph.pos(handle).bbox(false));
    let left = corners().map(|(corner, _)| corner.x).reduce(f64::min).unwrap_or(0.0);
    let mut free =
        Point::new(left, corners().map(|(_, corner)| corner.y + GAP.y).fold(0.0, f64::max));
    let mut nodes = Vec::new();
    for ((function, label), size) in hot.nodes.iter().zip(labels).zip(sizes) {
        let corner = handles.get(&function.id).map(|&handle| graph.pos(handle).bbox(false).0);
        let corner = corner.unwrap_or_else(|| {
            if free.x + size.x > left + LOOSE_ROW_WIDTH {
                free = Point::new(left, free.y + HEIGHT + GAP.x);
            }
            let next = Point::new(free.x + size.x + GAP.x, free.y);
            std::mem::replace(&mut free, next)
        });
        nodes.push(json!({"id": function.id, "label": label, "x": corner.x, "y": corner.y, "width": size.x, "height": size.y}));
    }
    let edges = curves.0.into_iter().map(|(index, path, is_reversed)| {
        let edge = &hot.edges[index];
        json!({
            "caller": edge.caller, "callee": edge.callee, "kind": edge.kind, "count": edge.count,
            "percent": profile.percent(edge.samples), "path": path, "reversed": is_reversed,
        })
    });
    json!({"nodes": nodes, "edges": edges.collect::<Vec<_>>(), "remark": hot.remark})
}

/// A qualified name, like an address, is told from its neighbours by its end, so that is the part
/// to keep.
fn label(name: &str) -> String {
    let head = &name[..name.find(['<', '(']).filter(|&at| at > 0).unwrap_or(name.len())];
    match head.rsplit_once("::").or_else(|| head.rsplit_once(".so")) {
        Some((_, last)) if name.chars().count() > LONGEST_LABEL => {
            shorten(&format!("…{}", &name[head.len() - last.len()..]), LONGEST_LABEL)
        }
        _ => shorten(name, LONGEST_LABEL),
    }
}

/// Collects each edge's index, its SVG path, and whether the path runs from callee to caller.
#[derive(Default)]
struct Curves(Vec<(usize, String, bool)>);

impl RenderBackend for Curves {
    fn draw_arrow(
        &mut self,
        path: &[(Point, Point)],
        _: bool,
        head: (bool, bool),
        _: &StyleAttr,
        index: Option<String>,
        _: &str,
    ) {
        let (Some(index), [first, second, rest @ ..]) =
            (index.and_then(|index| index.parse().ok()), path)
        else {
            return;
        };
        let pair = |(a, b): &(Point, Point)| format!("{:.1} {:.1} {:.1} {:.1}", a.x, a.y, b.x, b.y);
        let mut text = format!(
            "M{:.1} {:.1}C{:.1} {:.1} {}",
            first.0.x,
            first.0.y,
            first.1.x,
            first.1.y,
            pair(second)
        );
        text.extend(rest.iter().map(|points| format!("S{}", pair(points))));
        self.0.push((index, text, head.0));
    }

    fn draw_rect(
        &mut self,
        _: Point,
        _: Point,
        _: &StyleAttr,
        _: Option<String>,
        _: Option<ClipHandle>,
    ) {
    }
    fn draw_line(&mut self, _: Point, _: Point, _: &StyleAttr, _: Option<String>) {}
    fn draw_circle(&mut self, _: Point, _: Point, _: &StyleAttr, _: Option<String>) {}
    fn draw_text(&mut self, _: Point, _: &str, _: &StyleAttr) {}
    fn create_clip(&mut self, _: Point, _: Point, _: usize) -> ClipHandle {
        0
    }
}
