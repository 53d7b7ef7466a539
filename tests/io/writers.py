"""Writes the marks of the image a.png as each tool does. A mark is a label, x and y."""

import gzip
import io
import json
import sqlite3
import zipfile
from contextlib import closing

import openpyxl
import roifile

from tests.helpers import geojson

WIDTH, HEIGHT, MPP = 900, 600, 0.25
R = 10


def square(x, y):
    return [[x - R, y - R], [x + R, y - R], [x + R, y + R], [x - R, y + R]]


def table(header, row, name="a.csv"):
    return lambda marks: {name: "\n".join([header, *(row(*mark) for mark in marks)])}


def xml(name, outer, item):
    return lambda marks: {name: outer.format("".join(item(*mark) for mark in marks))}


def qupath(marks):
    return geojson(*((label, "Polygon", [square(x, y)]) for label, x, y in marks))


def nested(marks):
    outline = json.loads(geojson(("Tumor", "Polygon", [[[0, 0], [WIDTH, 0], [0, HEIGHT]]])))
    derived = [(f"Tumor: {label}", x, y) for label, x, y in marks]
    outline["features"][0]["properties"]["childObjects"] = json.loads(qupath(derived))["features"]
    return {"a.geojson": json.dumps(outline)}


def with_property(describe):
    def write(marks):
        document = json.loads(geojson(*((None, "Point", [x, y]) for _, x, y in marks)))
        for feature, (label, *_) in zip(document["features"], marks, strict=True):
            feature["properties"] = describe(label)
        return {"a.geojson": json.dumps(document)}

    return write


def zipped(members):
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, own in members.items():
            archive.writestr(name, own)
    return content.getvalue()


def imagej(marks):
    rois = (roifile.ImagejRoi.frompoints(square(x, y), name=label) for label, x, y in marks)
    return {"RoiSet.zip": zipped({f"{n}.roi": roi.tobytes() for n, roi in enumerate(rois)})}


def workbook(marks):
    book, content = openpyxl.Workbook(), io.BytesIO()
    book.active.append(["Read me"])
    sheet = book.create_sheet("Counts")
    for row in ["Case 7"], [], [None, "X", "Y", "Class"], *([None, x, y, c] for c, x, y in marks):
        sheet.append(row)
    book.save(content)
    return {"a.xlsx": content.getvalue()}


def labelme(marks):
    shapes = [
        {"label": label, "points": [[x, y], [x + R, y]], "shape_type": "circle", "flags": {}}
        for label, x, y in marks
    ]
    return {"a.json": json.dumps({"shapes": shapes, "imageWidth": WIDTH, "imageHeight": HEIGHT})}


def coco(marks):
    items = [
        {
            "image_id": 1,
            "category_id": label,
            "bbox": [x - R, y - R, 2 * R, 2 * R],
            "area": 4 * R * R,
        }
        for label, x, y in marks
    ]
    kinds = [{"id": label, "name": label} for label, *_ in marks]
    images = [{"id": 1, "file_name": "a.png"}]
    return {"set.json": json.dumps({"images": images, "annotations": items, "categories": kinds})}


def yolo(marks):
    rows = (f"{int(c == 'mitosis')} {x / WIDTH} {y / HEIGHT} 0.02 0.03" for c, x, y in marks)
    return {"a.txt": "\n".join(rows), "obj.names": "look-alike\nmitosis"}


def sliderunner(marks):
    with closing(sqlite3.connect(":memory:")) as database:
        database.executescript("""
            CREATE TABLE Slides (uid, filename); INSERT INTO Slides VALUES (1, 'a.png');
            CREATE TABLE Classes (uid, name);
            CREATE TABLE Annotations (uid, slide, type, agreedClass);
            CREATE TABLE Annotations_coordinates
                (uid, annoId, coordinateX, coordinateY, orderIdx);""")
        for n, (label, x, y) in enumerate(marks):
            database.execute("INSERT INTO Classes VALUES (?, ?)", (n, label))
            database.execute("INSERT INTO Annotations VALUES (?, 1, 1, ?)", (n, n))
            database.execute("INSERT INTO Annotations_coordinates VALUES (?,?,?,?,1)", (n, n, x, y))
        return {"all.sqlite": database.serialize()}


WRITERS = {
    "csv": table("x,y,label", lambda c, x, y: f"{x},{y},{c}"),
    "flag": table("x;y;is_mitosis", lambda c, x, y: f"{x};{y};{c == 'mitosis'}"),
    "denial": table("x,y,Hard negative", lambda c, x, y: f"{x},{y},{int(c != 'mitosis')}"),
    "cell type": table("id,X,Y,Cell type,type", lambda c, x, y: f"{x}{y},{x},{y},{c},point"),
    "name": table("name,x,y", lambda c, x, y: f"{c} {x},{x},{y}"),
    "any column": table("x,y,what,area", lambda c, x, y: f"{x},{y},{c},{x}"),
    "micrometres": table("x (µm),y (µm),class", lambda c, x, y: f"{x * MPP:.4f},{y * MPP:.4f},{c}"),
    "fractions": table(
        "x_norm,y_norm,class", lambda c, x, y: f"{x / WIDTH:.7f},{y / HEIGHT:.7f},{c}"
    ),
    "rows": table("row,col,class", lambda c, x, y: f"{y},{x},{c}"),
    "corner": table("left,top,w,h,class", lambda c, x, y: f"{x - R},{y - R},{2 * R},{2 * R},{c}"),
    "centre": table("cx,cy,w,h,class", lambda c, x, y: f"{x},{y},{2 * R},{2 * R},{c}"),
    "roboflow": table(
        "filename,width,height,class,xmin,ymin,xmax,ymax",
        lambda c, x, y: f"a.png,{WIDTH},{HEIGHT},{c},{x - R},{y - R},{x + R},{y + R}",
        "_annotations.csv",
    ),
    "imagej table": table(" ,Label,X (px),Y (px)", lambda c, x, y: f"1,a.png:{c},{x},{y}", "R.csv"),
    "qupath points": table("x\ty\tclass\tname", lambda c, x, y: f"{x}\t{y}\t{c}\t", "a-points.tsv"),
    "qupath measurements": table(
        "Image\tObject type\tClassification\tParent\tROI\tCentroid X µm\tCentroid Y µm",
        lambda c, x, y: f"a.png\tDetection\t{c}\tTumor\tPolygon\t{x * MPP:.3f}\t{y * MPP:.3f}",
        "a.txt",
    ),
    "xlsx": workbook,
    "geojson": lambda marks: {"a.geojson": qupath(marks)},
    "gzip": lambda marks: {"a.geojson.gz": gzip.compress(qupath(marks).encode(), mtime=0)},
    "zip": lambda marks: {"a.zip": zipped({"a.geojson": qupath(marks)})},
    "nested": nested,
    "geopandas": with_property(lambda c: {"classification": json.dumps({"name": c})}),
    "property": with_property(lambda c: {"metadata": {"label": c}, "name": "Annotation 1"}),
    "labelme": labelme,
    "coco": coco,
    "yolo": yolo,
    "sliderunner": sliderunner,
    "imagej": imagej,
    "voc": xml(
        "a.xml",
        "<annotation>{}</annotation>",
        lambda c, x, y: (
            f"<object><name>{c}</name><bndbox>"
            f"<xmin>{x - R}</xmin><ymin>{y - R}</ymin>"
            f"<xmax>{x + R}</xmax><ymax>{y + R}</ymax></bndbox></object>"
        ),
    ),
    "asap": xml(
        "a.xml",
        "<ASAP_Annotations><Annotations>{}</Annotations></ASAP_Annotations>",
        lambda c, x, y: (
            f'<Annotation Type="Dot" PartOfGroup="{c}" Name="Annotation 1">'
            f'<Coordinates><Coordinate X="{x}" Y="{y}"/></Coordinates></Annotation>'
        ),
    ),
    "imagescope": xml(
        "a.xml",
        '<Annotations MicronsPerPixel="0.25">{}</Annotations>',
        lambda c, x, y: (
            f'<Annotation Name="{c}"><Regions><Region Type="2" Text="7"><Vertices>'
            f'<Vertex X="{x - R}" Y="{y - R}"/><Vertex X="{x + R}" Y="{y + R}"/>'
            "</Vertices></Region></Regions></Annotation>"
        ),
    ),
    "ndpa": xml(
        "a.png.ndpa",
        "<annotations>{}</annotations>",
        lambda c, x, y: (
            f'<ndpviewstate><title>{c}</title><x>0</x><annotation type="circle">'
            f"<x>{(x - WIDTH / 2) * 250}</x><y>{(y - HEIGHT / 2) * 250}</y><radius>2500</radius>"
            "</annotation></ndpviewstate>"
        ),
    ),
    "cvat": xml(
        "annotations.xml",
        '<annotations><version>1.1</version><image name="x/a.png">{}</image></annotations>',
        lambda c, x, y: (
            f'<ellipse label="cell" cx="{x}" cy="{y}" rx="9" ry="7">'
            f'<attribute name="mitosis">{str(c == "mitosis").lower()}</attribute></ellipse>'
        ),
    ),
    "cell counter": xml(
        "CellCounter_a.xml",
        "<CellCounter_Marker_File><Marker_Data>{}</Marker_Data></CellCounter_Marker_File>",
        lambda c, x, y: (
            f"<Marker_Type><Type>{len(c)}</Type><Name>{c}</Name><Marker>"
            f"<MarkerX>{x}</MarkerX><MarkerY>{y}</MarkerY></Marker></Marker_Type>"
        ),
    ),
}
